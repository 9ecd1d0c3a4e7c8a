stretto_tests(testing TORCH
  SOURCES launch_test.cpp simulate_test.cpp
  LINK stretto_testing stretto_strategies)
add_dependencies(testing_tests stretto)
