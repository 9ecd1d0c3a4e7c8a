# Everything that `./dev` needs to build, test and lint Stretto.
name: stretto
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain. The sysroot sets the oldest glibc that the build runs on.
  - clangxx=22.1
  - clang-tools=22.1
  - compiler-rt=22.1
  - lld=22.1
  - sysroot_linux-64=2.28
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  # Libraries. Torch's CMake files ask for libprotobuf.
  - libtorch=2.14.1=cpu_mkl*
  - libprotobuf=7.35
  - ucx=1.22
  - libboost-devel=1.91
  - fmt=12.1
  - cli11=2.7
  - nlohmann_json=3.12
  - tomlplusplus=3
  - xxhash=0.8
  - zlib=1.3
  - openssl=3
  # Packages.
  - patchelf=0
  - pybind11=3
  - scikit-build-core=1
  # Tests and linters. PyTorch and transformers compute the numbers that the tests compare with.
  - gtest=1.18
  - python=3.13
  - pytorch=2.14.1
  - transformers=5.9
  - pytest=9.1
  - pytest-xdist=3
  - ruff=0.16
  - mypy=1.20
  - shellcheck=0.11
  - pip
  # conda-forge's TensorBoard does not solve with this LibTorch.
  - pip:
      - tensorboard==2.22.0
