# Finds what Stretto's libraries link. The installed package includes it too, since they are static.

find_package(Threads REQUIRED)
find_package(Boost 1.86 CONFIG REQUIRED)
find_package(fmt 10 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(ucx CONFIG REQUIRED)
include("${CMAKE_CURRENT_LIST_DIR}/torch.cmake")

# Libraries from conda need its libstdc++, which is newer than that of the system's compiler. And
# conda's linker, which that compiler may find first, would check them against conda's older glibc.
get_target_property(stretto_fmt_library fmt::fmt LOCATION)
cmake_path(GET stretto_fmt_library PARENT_PATH stretto_library_folder)
if(EXISTS "${stretto_library_folder}/libstdc++.so")
  target_link_directories(stretto_torch INTERFACE "${stretto_library_folder}")
  target_link_options(stretto_torch INTERFACE LINKER:--allow-shlib-undefined)
endif()

# For libraries that ship no CMake package.
function(stretto_find_library target header library)
  find_path(${library}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${library}_LIBRARY ${library} REQUIRED)
  add_library(${target} UNKNOWN IMPORTED)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION ${${library}_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${${library}_INCLUDE_DIR})
endfunction()

stretto_find_library(stretto_xxhash xxhash.h xxhash)
