stretto_tests(transports SHARDS 2
  SOURCES
    call_log_test.cpp cluster.cpp collectives_test.cpp fabric_test.cpp kernels_test.cpp
    point_to_point_test.cpp simulation_test.cpp ucx_test.cpp
  LINK stretto_transports)

if(STRETTO_HAS_CUDA)
  target_sources(transports_tests PRIVATE gpu_cluster.cpp gpu_double_test.cpp nccl_test.cpp)
  target_link_libraries(transports_tests PRIVATE gpu_double_nccl stretto_cuda_headers)
endif()
