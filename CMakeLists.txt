cmake_minimum_required(VERSION 3.25)
project(stretto VERSION 0.1.0 LANGUAGES C CXX)

option(STRETTO_BUILD_TESTS "Build the tests and the examples" OFF)
option(STRETTO_PYTHON "Build the Python package" OFF)
set(STRETTO_SANITIZERS "" CACHE STRING "What to pass to -fsanitize")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(STRETTO_PYTHON)
  include(cmake/python.cmake)
endif()
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

# Each layer is one library, and links only those before it. The `stretto` command starts quickly
# because it loads no LibTorch, so the files of a layer that it shares are set apart as NAME_plain.
foreach(layer runtime transports launch actors tensors strategies training)
  add_subdirectory(stretto/${layer})
endforeach()
add_subdirectory(apps)
if(GTest_FOUND)
  add_subdirectory(stretto/testing)
endif()
if(STRETTO_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/install.cmake)

if(STRETTO_BUILD_TESTS)
  enable_testing()
  add_subdirectory(bench/native)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
