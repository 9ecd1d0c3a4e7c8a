stretto_tests(strategies TORCH SHARDS 2
  SOURCES harness.cpp overlap_test.cpp
  LINK stretto_strategies stretto_test_support)
add_dependencies(strategies_tests stretto)
