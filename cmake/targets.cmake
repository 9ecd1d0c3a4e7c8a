# How Stretto's libraries, programs and tests are declared.
#
# Parsing LibTorch's headers takes most of a file's compile time, so every target shares one of
# two precompiled headers: with LibTorch (TORCH) or without. Sharing needs equal code generation
# flags, which is why -fPIC is set for programs too.

include(GNUInstallDirs)

# GCC instantiates LibTorch's templates again for every file, even from a precompiled header. So it
# compiles each library as one file, in which names in unnamed namespaces must differ.
set(unity_pays OFF)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT STRETTO_BUILD_TESTS)
  set(unity_pays ON)
endif()
option(STRETTO_UNITY "Compile each library that uses LibTorch as one file" ${unity_pays})

add_compile_options(-fPIC -pthread -Wall -Wextra -Wno-missing-field-initializers)
add_link_options(LINKER:--as-needed)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  # Lets ccache reuse objects that were built on a precompiled header.
  add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
else()
  # GCC raises the first falsely wherever an optional of a shared pointer is moved, and the second
  # because it takes the sources of a unity build for headers.
  add_compile_options(-Wno-maybe-uninitialized -Wno-subobject-linkage)
endif()
if(STRETTO_SANITIZERS)
  add_compile_options(-fsanitize=${STRETTO_SANITIZERS} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${STRETTO_SANITIZERS})
  string(REPLACE "-O2" "-O1" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
endif()

set(common_headers
  <algorithm> <chrono> <coroutine> <deque> <filesystem> <functional> <map> <memory> <mutex>
  <optional> <ranges> <span> <string> <thread> <unordered_map> <variant> <vector>
  <boost/pfr/core.hpp> <fmt/format.h> <fmt/ranges.h>)
set(common_libraries Boost::headers fmt::fmt)
if(STRETTO_BUILD_TESTS)
  list(APPEND common_headers <gtest/gtest.h> <gmock/gmock.h>)
  list(APPEND common_libraries GTest::gmock)
endif()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
foreach(kind plain torch)
  add_library(stretto_pch_${kind} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
  target_link_libraries(stretto_pch_${kind} PRIVATE ${common_libraries})
  target_precompile_headers(stretto_pch_${kind} PRIVATE ${common_headers})
endforeach()
target_link_libraries(stretto_pch_torch PRIVATE stretto_torch)
target_precompile_headers(stretto_pch_torch PRIVATE <torch/torch.h>)
add_custom_target(precompiled_headers DEPENDS stretto_pch_plain stretto_pch_torch)

# Everything in build/bin.
add_custom_target(programs)

# Shared by the functions below, which take: NAME [TORCH] SOURCES file... [LINK target...]
function(stretto_configure target visibility)
  cmake_parse_arguments(arg "TORCH" "" "SOURCES;LINK" ${ARGN})
  target_sources(${target} PRIVATE ${arg_SOURCES})
  target_include_directories(${target} ${visibility} $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(${target} ${visibility} ${arg_LINK} PRIVATE fmt::fmt)
  if(arg_TORCH)
    target_link_libraries(${target} ${visibility} stretto_torch)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ${STRETTO_UNITY} UNITY_BUILD_BATCH_SIZE 0
      UNITY_BUILD_CODE_BEFORE_INCLUDE "#include <ATen/ATen.h>")
  endif()
  if(arg_TORCH AND NOT STRETTO_UNITY)
    target_precompile_headers(${target} REUSE_FROM stretto_pch_torch)
  else()
    target_precompile_headers(${target} REUSE_FROM stretto_pch_plain)
  endif()
endfunction()

set(product_folder ${PROJECT_SOURCE_DIR}/stretto)

function(stretto_library name)
  add_library(stretto_${name} STATIC)
  add_library(stretto::${name} ALIAS stretto_${name})
  # A static library's files need not wait for the libraries that it links.
  set_target_properties(stretto_${name} PROPERTIES OPTIMIZE_DEPENDENCIES ON
    EXPORT_NAME detail-${name})
  stretto_configure(stretto_${name} PUBLIC ${ARGN})
  cmake_path(IS_PREFIX product_folder ${CMAKE_CURRENT_SOURCE_DIR} is_product)
  if(is_product)
    install(TARGETS stretto_${name} EXPORT stretto-targets)
  endif()
endfunction()

function(stretto_executable name folder)
  add_executable(${name})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
  stretto_configure(${name} PRIVATE ${ARGN})
endfunction()

function(stretto_program name)
  stretto_executable(${name} bin ${ARGN})
  add_dependencies(programs ${name})
  set_target_properties(${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${name})
endfunction()

# build/tests/NAME_tests. CTest runs it as a few shards, since a process per case would spend
# longer loading LibTorch than testing.
function(stretto_tests name)
  cmake_parse_arguments(arg "" "SHARDS" "" ${ARGN})
  stretto_executable(${name}_tests tests ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name}_tests PRIVATE GTest::gmock GTest::gmock_main)
  if(NOT arg_SHARDS)
    set(arg_SHARDS 1)
  endif()
  math(EXPR last "${arg_SHARDS} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}.${shard} COMMAND ${name}_tests --gtest_brief=1)
    set_tests_properties(${name}.${shard} PROPERTIES TIMEOUT 900
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${arg_SHARDS};GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()
