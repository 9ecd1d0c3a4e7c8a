cmake_minimum_required(VERSION 3.25)
project(trainer C CXX)

find_package(stretto REQUIRED)
add_executable(trainer_test trainer_test.cpp)
target_link_libraries(trainer_test stretto::stretto stretto::testing GTest::gtest_main)
