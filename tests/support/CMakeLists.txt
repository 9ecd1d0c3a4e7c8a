stretto_library(test_support TORCH SOURCES ranks.cpp LINK stretto_testing GTest::gmock)
