stretto_library(transports
  SOURCES dtype.cpp sim/sim_fabric.cpp sim/sim_loop.cpp sim/simulation.cpp
  LINK stretto_runtime)
