stretto_library(tensors TORCH
  SOURCES
    gather_values.cpp host_memory.cpp metrics.cpp rank_context.cpp staging.cpp tensor_buffer.cpp
    tensor_codec.cpp torch_internals.cpp versions.cpp world.cpp
  LINK stretto_actors)
# The libtorch.so of PyTorch's wheel exports parts of std::filesystem, whose remove_all crashes. So
# the real ones must come first, in every program that links LibTorch.
target_link_options(stretto_tensors INTERFACE "LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state")
