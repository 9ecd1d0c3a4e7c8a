stretto_tests(strategies TORCH SHARDS 2
  SOURCES
    batch_norm_test.cpp blueprint_test.cpp footprint_test.cpp hangs_test.cpp harness.cpp
    misuse_test.cpp numbers_test.cpp overlap_test.cpp precision_test.cpp property_test.cpp
    published_test.cpp pipeline_test.cpp schedules_test.cpp split_model.cpp tensor_test.cpp
  LINK stretto_strategies stretto_test_support)
add_dependencies(strategies_tests stretto)
