# The double is libcuda.so.1, so Stretto's dlopen finds it in any process that has loaded it. Its
# libnccl.so.2 is empty and leads to the same code.
foreach(name cuda nccl torch)
  add_library(gpu_double_${name} SHARED)
  set_target_properties(gpu_double_${name} PROPERTIES DEFINE_SYMBOL "")
  target_link_options(gpu_double_${name} PUBLIC LINKER:--no-as-needed)
endforeach()
set_target_properties(gpu_double_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(gpu_double_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)

stretto_configure(gpu_double_cuda PRIVATE
  SOURCES calls.cpp communicators.cpp driver.cpp launch.cpp machine.cpp memory.cpp post.cpp
    profiler.cpp
  LINK stretto_transports stretto_cuda_headers)
target_sources(gpu_double_nccl PRIVATE ${PROJECT_BINARY_DIR}/empty.cpp)
target_link_libraries(gpu_double_nccl PUBLIC gpu_double_cuda)

# In LD_PRELOAD, this gives a program on LibTorch the double's GPUs.
stretto_configure(gpu_double_torch PRIVATE TORCH
  SOURCES torch_device.cpp torch_kernel.cpp torch_operators.cpp
  LINK gpu_double_nccl stretto_runtime)
set_target_properties(gpu_double_torch PROPERTIES EXCLUDE_FROM_ALL ON)
