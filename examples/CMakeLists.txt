# Each NAME.cpp here becomes build/examples/NAME.
add_custom_target(examples)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  stretto_executable(${name} examples TORCH SOURCES ${source} LINK stretto_training ZLIB::ZLIB)
  add_dependencies(examples ${name})
endforeach()
target_link_libraries(manual PRIVATE stretto_testing GTest::gtest_main)
add_dependencies(manual stretto)
