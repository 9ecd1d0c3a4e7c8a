cmake_minimum_required(VERSION 3.25)
project(stretto VERSION 0.1.0 LANGUAGES C CXX)

option(STRETTO_BUILD_TESTS "Build the tests and the examples" OFF)
set(STRETTO_SANITIZERS "" CACHE STRING "What to pass to -fsanitize")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

# Each layer links only those before it.
foreach(layer runtime transports actors tensors strategies training cli)
  add_subdirectory(stretto/${layer})
endforeach()
if(GTest_FOUND)
  add_subdirectory(stretto/testing)
endif()
include(cmake/install.cmake)

if(STRETTO_BUILD_TESTS)
  enable_testing()
  add_subdirectory(bench/native)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
