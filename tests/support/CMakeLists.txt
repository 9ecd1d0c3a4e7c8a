add_library(stretto_test_support STATIC)
stretto_configure(stretto_test_support PUBLIC TORCH
  SOURCES ranks.cpp
  LINK stretto_testing GTest::gmock)
