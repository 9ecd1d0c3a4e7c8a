stretto_library(test_models TORCH
  SOURCES habits.cpp harness.cpp split_model.cpp
  LINK stretto_strategies stretto_test_support)

stretto_tests(strategies TORCH SHARDS 2
  SOURCES
    auto_sharding_test.cpp batch_norm_test.cpp blueprint_test.cpp chunked_loss_test.cpp
    footprint_test.cpp hangs_test.cpp misuse_test.cpp narrow_wire_test.cpp numbers_test.cpp
    ops_test.cpp overlap_test.cpp pipeline_test.cpp
    precision_test.cpp property_test.cpp reproducible_test.cpp published_test.cpp schedules_test.cpp side_loss_test.cpp
    tensor_test.cpp watched_test.cpp
  LINK stretto_test_models stretto_training)
add_dependencies(strategies_tests stretto)
