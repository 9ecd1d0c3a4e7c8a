stretto_library(tensors TORCH
  SOURCES
    rank_context.cpp torch_internals.cpp versions.cpp
    backend/backend_job.cpp backend/backend_work.cpp backend/call_order.cpp
    backend/callback_threads.cpp backend/torch_backend.cpp
    collectives/communicator.cpp collectives/differentiable.cpp collectives/gather_values.cpp
    collectives/metrics.cpp collectives/reducer.cpp collectives/work.cpp collectives/world.cpp
    memory/host_memory.cpp memory/memory_use.cpp memory/staging.cpp memory/tensor_buffer.cpp memory/tensor_codec.cpp
  LINK stretto_actors)
# The libtorch.so of PyTorch's wheel exports parts of std::filesystem, whose remove_all crashes. So
# the real ones must come first, in every program that links LibTorch.
target_link_options(stretto_tensors INTERFACE "LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state")
