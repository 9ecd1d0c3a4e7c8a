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

include(${CMAKE_CURRENT_LIST_DIR}/libraries.cmake)
stretto_require(UCX "${ucx_VERSION}" 1.17)
find_package(CLI11 2.6 CONFIG REQUIRED)
find_package(tomlplusplus 3 CONFIG REQUIRED)

# Without it there is no stretto::testing.
if(STRETTO_BUILD_TESTS)
  find_package(GTest CONFIG REQUIRED)
else()
  find_package(GTest CONFIG)
endif()
