stretto_library(tensors TORCH
  SOURCES
    gather_values.cpp metrics.cpp site.cpp staging.cpp
    tensor_buffer.cpp tensor_codec.cpp versions.cpp world.cpp
  LINK stretto_actors)
target_sources(stretto_tensors PRIVATE host_memory.cpp)
