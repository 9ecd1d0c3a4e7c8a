# Finds the headers of CUDA and NCCL, and sets STRETTO_HAS_CUDA. The libraries themselves are loaded
# at run time, so one build serves machines with and without a GPU.

set(STRETTO_CUDA AUTO CACHE STRING "Build GPU support: AUTO (if the headers are found), ON or OFF")
set_property(CACHE STRETTO_CUDA PROPERTY STRINGS AUTO ON OFF)

set(STRETTO_HAS_CUDA OFF CACHE INTERNAL "")
if(STRETTO_CUDA)
  # PyTorch's wheel has its own CUDA and NCCL beside it. Those of CUDA 13 lack a few headers, unless
  # the wheels nvidia-cuda-crt and nvidia-cuda-cccl are there too.
  get_filename_component(wheels "${stretto_torch_root}/../nvidia" ABSOLUTE)
  set(roots ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda)
  if(NOT CUDAToolkit_ROOT AND EXISTS ${wheels}/cu13/include/crt)
    list(PREPEND roots ${wheels}/cu13)
  endif()
  set(folders include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)
  find_path(STRETTO_CUDA_INCLUDE_DIR cuda_runtime.h HINTS ${roots} PATH_SUFFIXES ${folders})
  find_path(STRETTO_NCCL_INCLUDE_DIR nccl.h
    HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${wheels}/nccl ${roots} PATH_SUFFIXES ${folders})

  if(STRETTO_CUDA_INCLUDE_DIR AND STRETTO_NCCL_INCLUDE_DIR)
    set(CMAKE_REQUIRED_INCLUDES ${STRETTO_CUDA_INCLUDE_DIR} ${STRETTO_NCCL_INCLUDE_DIR})
    check_cxx_source_compiles("
      #include <cuda.h>
      #include <nccl.h>
      static_assert(CUDA_VERSION >= 12000 && NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0));
      int main() {}" STRETTO_CUDA_IS_RECENT)
    unset(CMAKE_REQUIRED_INCLUDES)
  endif()

  if(STRETTO_CUDA_IS_RECENT)
    set(STRETTO_HAS_CUDA ON CACHE INTERNAL "")
    add_library(stretto_cuda_headers INTERFACE IMPORTED GLOBAL)
    target_include_directories(stretto_cuda_headers
      INTERFACE ${STRETTO_CUDA_INCLUDE_DIR} ${STRETTO_NCCL_INCLUDE_DIR})
  elseif(NOT STRETTO_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "GPU support needs the headers of CUDA 12.0 and NCCL 2.27, or newer: "
      "set CUDAToolkit_ROOT and NCCL_ROOT")
  endif()
endif()
message(STATUS "Stretto's GPU support: ${STRETTO_HAS_CUDA}")
