stretto_tests(tensors TORCH SOURCES metrics_test.cpp world_test.cpp LINK stretto_test_support)
add_dependencies(tensors_tests stretto)
