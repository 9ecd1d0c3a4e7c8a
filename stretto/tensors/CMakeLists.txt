stretto_library(tensors TORCH
  SOURCES site.cpp tensor_buffer.cpp tensor_codec.cpp world.cpp
  LINK stretto_actors)
