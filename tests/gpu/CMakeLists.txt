add_subdirectory(double)

# A LibTorch with CUDA has a GPU of its own, and needs the real NCCL.
if(NOT EXISTS "${stretto_torch_root}/lib/libtorch_cuda.so")
  stretto_tests(gpu TORCH SHARDS 2
    SOURCES memory_test.cpp ordering_test.cpp parity_test.cpp
    LINK stretto_apps stretto_communicator_suite stretto_test_models stretto_cuda_headers
      gpu_double_nccl)
  add_dependencies(gpu_tests stretto stretto-rank gpu_double_torch)
endif()
