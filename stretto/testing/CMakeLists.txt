add_library(stretto_testing STATIC)
add_library(stretto::testing ALIAS stretto_testing)
set_target_properties(stretto_testing PROPERTIES EXPORT_NAME testing OPTIMIZE_DEPENDENCIES ON)
stretto_configure(stretto_testing PUBLIC TORCH
  SOURCES launch.cpp reports.cpp session.cpp simulate.cpp simulated_process.cpp
  LINK stretto_tensors GTest::gtest $<INSTALL_INTERFACE:stretto::stretto>)
install(TARGETS stretto_testing EXPORT stretto-testing)
add_dependencies(programs stretto_testing)

include(${PROJECT_SOURCE_DIR}/cmake/command_path.cmake)
stretto_command_source(source ${PROJECT_BINARY_DIR}/bin/stretto)
target_sources(stretto_testing INTERFACE $<BUILD_INTERFACE:${source}>)
