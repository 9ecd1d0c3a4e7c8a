stretto_library(tensors TORCH
  SOURCES
    gather_values.cpp host_memory.cpp metrics.cpp site.cpp staging.cpp tensor_buffer.cpp
    tensor_codec.cpp versions.cpp world.cpp
  LINK stretto_actors)
