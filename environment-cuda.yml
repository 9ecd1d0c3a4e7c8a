# What `./dev` builds with for NVIDIA GPUs: GCC, and the LibTorch and NCCL of PyTorch's wheel.
name: stretto-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain. The sysroot sets the oldest glibc that the build runs on.
  - gxx=14
  - sysroot_linux-64=2.28
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - patchelf=0
  - scikit-build-core=1
  # Libraries, as in environment.yml.
  - ucx=1.22
  - libboost-devel=1.91
  - fmt=12.1
  - cli11=2.7
  - nlohmann_json=3.12
  - tomlplusplus=3
  - xxhash=0.8
  - zlib=1.3
  - openssl=3
  - gtest=1.18
  # No NumPy: the GPU bundle's script is tested here, and may count on nothing but the wheel.
  - python=3.12
  - pip
  - pip:
      - torch==2.11.0
      # Headers that those of the wheel's CUDA and NCCL include.
      - nvidia-cuda-crt==13.0.*
      - nvidia-cuda-cccl==13.0.*
