# Finds LibTorch, as the target stretto_torch. Sets stretto_torch_root and _version.
#
# The CMake files of a LibTorch for CUDA demand a whole CUDA Toolkit, with nvcc. Stretto compiles no
# kernel, so it names the libraries of such a LibTorch itself, and a pip wheel is enough.

find_path(STRETTO_TORCH_CONFIG_DIR TorchConfig.cmake REQUIRED
  HINTS ${Torch_DIR} ${Torch_ROOT} ENV Torch_DIR ENV Torch_ROOT
  PATH_SUFFIXES share/cmake/Torch cmake/Torch Torch lib/${CMAKE_LIBRARY_ARCHITECTURE}/cmake/Torch
  DOC "The folder of TorchConfig.cmake. Add LibTorch's folder to CMAKE_PREFIX_PATH to have it found.")
get_filename_component(stretto_torch_root "${STRETTO_TORCH_CONFIG_DIR}/../../.." ABSOLUTE)

block(PROPAGATE stretto_torch_version)
  include("${STRETTO_TORCH_CONFIG_DIR}/TorchConfigVersion.cmake")
  set(stretto_torch_version ${PACKAGE_VERSION})
  if(PACKAGE_VERSION VERSION_LESS 2.11)
    message(FATAL_ERROR "Stretto needs LibTorch 2.11 or newer, and found ${PACKAGE_VERSION} "
      "in ${stretto_torch_root}")
  endif()
endblock()

add_library(stretto_torch INTERFACE IMPORTED)
if(EXISTS "${stretto_torch_root}/lib/libtorch_cuda.so" AND NOT TARGET torch)
  target_include_directories(stretto_torch INTERFACE
    "${stretto_torch_root}/include" "${stretto_torch_root}/include/torch/csrc/api/include")
  # No symbol refers to libtorch.so, but loading it is what registers CUDA's operators.
  set(CMAKE_LINK_LIBRARY_USING_stretto_needed
    "LINKER:--push-state,--no-as-needed" <LINK_ITEM> "LINKER:--pop-state" CACHE INTERNAL "")
  set(CMAKE_LINK_LIBRARY_USING_stretto_needed_SUPPORTED TRUE CACHE INTERNAL "")
  target_link_libraries(stretto_torch INTERFACE
    "$<LINK_LIBRARY:stretto_needed,${stretto_torch_root}/lib/libtorch.so>"
    "${stretto_torch_root}/lib/libtorch_cpu.so" "${stretto_torch_root}/lib/libc10.so")
else()
  if(NOT TARGET torch)
    find_package(Torch CONFIG REQUIRED PATHS "${STRETTO_TORCH_CONFIG_DIR}" NO_DEFAULT_PATH)
  endif()
  target_link_libraries(stretto_torch INTERFACE torch)
endif()
