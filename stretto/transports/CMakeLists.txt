# The launcher needs these two as well, and links no UCX.
stretto_library(nccl_settings SOURCES nccl_settings.cpp)
stretto_library(secret SOURCES secret.cpp LINK stretto_runtime)
target_link_libraries(stretto_secret PRIVATE OpenSSL::Crypto)

stretto_library(transports
  SOURCES
    call.cpp collectives.cpp dtype.cpp flight_recorder.cpp numa.cpp nvrtc.cpp ring_journal.cpp
    versions.cpp watchdog.cpp
    host/host_backend.cpp host/kernels.cpp host/ring.cpp host/team.cpp host/tree.cpp
    sim/sim_fabric.cpp sim/sim_loop.cpp sim/simulation.cpp
    ucx/context.cpp ucx/message_key.cpp ucx/ucx_fabric.cpp ucx/worker.cpp
  LINK stretto_nccl_settings stretto_runtime stretto_secret)
target_link_libraries(stretto_transports PRIVATE OpenSSL::Crypto ucx::ucp ucx::ucs ${CMAKE_DL_LIBS})

include(${PROJECT_SOURCE_DIR}/cmake/cuda.cmake)
if(STRETTO_HAS_CUDA)
  target_sources(stretto_transports PRIVATE
    cuda/api.cpp cuda/communicator.cpp cuda/cuda_device.cpp cuda/nccl_backend.cpp cuda/open.cpp
    cuda/profiling.cpp)
  target_link_libraries(stretto_transports PRIVATE $<BUILD_INTERFACE:stretto_cuda_headers>)
else()
  target_sources(stretto_transports PRIVATE cuda/absent.cpp)
endif()
