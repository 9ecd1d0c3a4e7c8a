stretto_library(transports
  SOURCES
    secret.cpp versions.cpp
    collectives/call.cpp collectives/collectives.cpp collectives/dtype.cpp
    collectives/flight_recorder.cpp collectives/point_to_point.cpp collectives/ring_call_log.cpp
    collectives/watchdog.cpp
    cuda/numa.cpp cuda/nvrtc.cpp cuda/settings.cpp
    host/host_backend.cpp host/kernels.cpp host/ring.cpp host/team.cpp host/tree.cpp
    links/faulty_links.cpp links/replaceable_peers.cpp links/watched_links.cpp
    sim/sim_fabric.cpp sim/sim_loop.cpp sim/sim_threads.cpp sim/simulation.cpp
    tcp/connection.cpp tcp/find_hub.cpp tcp/handshake.cpp tcp/interfaces.cpp tcp/socket.cpp
    tcp/star.cpp tcp/tls.cpp
    ucx/context.cpp ucx/message_key.cpp ucx/ucx_fabric.cpp ucx/worker.cpp
  LINK stretto_runtime)
# The builds for PyTorch's wheel are at -O1, where GCC would not vectorise the reductions.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(host/kernels.cpp PROPERTIES
    COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
endif()
# A program loads UCX only if it uses ucx/, since every link is --as-needed.
target_link_libraries(stretto_transports PRIVATE
  OpenSSL::Crypto OpenSSL::SSL ucx::ucp ucx::ucs ${CMAKE_DL_LIBS})

include(${PROJECT_SOURCE_DIR}/cmake/cuda.cmake)
if(STRETTO_HAS_CUDA)
  target_sources(stretto_transports PRIVATE
    cuda/api.cpp cuda/cuda_device.cpp cuda/nccl_backend.cpp cuda/nccl_communicator.cpp
    cuda/open.cpp
    cuda/profiling.cpp)
  target_link_libraries(stretto_transports PRIVATE $<BUILD_INTERFACE:stretto_cuda_headers>)
else()
  target_sources(stretto_transports PRIVATE cuda/absent.cpp)
endif()
