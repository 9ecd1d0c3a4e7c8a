# Finds what Stretto is built on, and refuses versions that are too old before anything compiles.

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Stretto runs on Linux only")
endif()

function(stretto_require what found oldest)
  if(found VERSION_LESS oldest)
    message(FATAL_ERROR "Stretto needs ${what} ${oldest} or newer, and found ${found}")
  endif()
endfunction()

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  stretto_require(GCC ${CMAKE_CXX_COMPILER_VERSION} 12)
else()
  stretto_require(Clang ${CMAKE_CXX_COMPILER_VERSION} 17)
endif()

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #include <features.h>
  static_assert(__GLIBC_PREREQ(2, 28));
  int main() {}" STRETTO_GLIBC_IS_RECENT)
if(NOT STRETTO_GLIBC_IS_RECENT)
  message(FATAL_ERROR "Stretto needs glibc 2.28 or newer")
endif()

find_package(Threads REQUIRED)
find_package(Boost 1.86 CONFIG REQUIRED)
find_package(fmt 10 CONFIG REQUIRED)
find_package(CLI11 2.4 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
find_package(ucx CONFIG REQUIRED)
stretto_require(UCX "${ucx_VERSION}" 1.17)
find_package(Torch 2.11 CONFIG REQUIRED)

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
stretto_find_library(stretto_sodium sodium.h sodium)

if(STRETTO_BUILD_TESTS)
  find_package(GTest CONFIG REQUIRED)
endif()
