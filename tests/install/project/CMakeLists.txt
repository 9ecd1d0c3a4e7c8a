cmake_minimum_required(VERSION 3.25)
project(trainer C CXX)

if(STRETTO_URL)
  include(FetchContent)
  FetchContent_Declare(stretto GIT_REPOSITORY ${STRETTO_URL} GIT_TAG main)
  FetchContent_MakeAvailable(stretto)
else()
  find_package(stretto REQUIRED)
endif()

# The test copies this from examples/.
add_executable(readme first_trainer.cpp)
target_link_libraries(readme stretto::stretto)
find_package(GTest REQUIRED)
add_executable(trainer_test trainer_test.cpp)
target_link_libraries(trainer_test stretto::stretto stretto::testing GTest::gtest_main)
