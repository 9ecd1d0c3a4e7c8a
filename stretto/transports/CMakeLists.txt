stretto_library(transports
  SOURCES
    call.cpp collectives.cpp dtype.cpp ring_journal.cpp watchdog.cpp
    host/host_backend.cpp host/kernels.cpp host/ring.cpp host/team.cpp host/tree.cpp
    sim/sim_fabric.cpp sim/sim_loop.cpp sim/simulation.cpp
    ucx/context.cpp ucx/ucx_fabric.cpp ucx/worker.cpp
    cuda/absent.cpp
  LINK stretto_runtime)
target_link_libraries(stretto_transports PRIVATE ucx::ucp ucx::ucs ${CMAKE_DL_LIBS})
