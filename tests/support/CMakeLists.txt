add_library(stretto_test_support STATIC)
stretto_configure(stretto_test_support PUBLIC TORCH
  SOURCES ranks.cpp
  LINK stretto_tensors GTest::gmock)
set_source_files_properties(ranks.cpp PROPERTIES
  COMPILE_DEFINITIONS STRETTO_COMMAND="${PROJECT_BINARY_DIR}/bin/stretto")
