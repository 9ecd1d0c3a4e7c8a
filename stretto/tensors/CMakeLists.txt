stretto_library(tensors TORCH
  SOURCES metrics.cpp site.cpp tensor_buffer.cpp tensor_codec.cpp world.cpp
  LINK stretto_actors)
