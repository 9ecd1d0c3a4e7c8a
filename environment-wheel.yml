# What pip builds Stretto with. Python and PyTorch are the user's own.
name: stretto-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain and libraries, as in environment-cuda.yml.
  - gxx=14
  - sysroot_linux-64=2.28
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - patchelf=0
  - ucx=1.22
  - libboost-devel=1.91
  - fmt=12.1
  - cli11=2.7
  - nlohmann_json=3.12
  - tomlplusplus=3
  - xxhash=0.8
  - zlib=1.3
  - openssl=3
  # PyTorch's wheel has the headers of NCCL, and not all those of CUDA that they include.
  - cuda-cudart-dev_linux-64=13.0
  - cuda-crt-dev_linux-64=13.0
  - cuda-cccl_linux-64=13.0
  - cuda-nvtx-dev=13.0
