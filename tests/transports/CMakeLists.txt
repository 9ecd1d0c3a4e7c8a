stretto_tests(transports SHARDS 2
  SOURCES
    cluster.cpp collectives_test.cpp fabric_test.cpp journal_test.cpp kernels_test.cpp
    simulation_test.cpp ucx_test.cpp
  LINK stretto_transports)
