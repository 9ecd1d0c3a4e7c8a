stretto_tests(testing TORCH
  SOURCES actors_test.cpp dealing_test.cpp launch_test.cpp protocols_test.cpp simulate_test.cpp
  LINK stretto_testing stretto_training)
add_dependencies(testing_tests stretto)
