// An allocator for CPU tensors that suits training.
#pragma once

namespace stretto {

/// From now on, large CPU tensors of this process take their memory from a pool, on huge pages,
/// that keeps what they free. Steps then fault in no pages, and leave fewer gaps than malloc does.
/// The process gives little back until it ends.
void pool_host_memory();

}  // namespace stretto
