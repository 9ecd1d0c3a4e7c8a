// How much memory a rank takes on its device: on a CPU all that its process has resident, and on a
// GPU what LibTorch and Stretto hold there.
#pragma once

#include <cstdint>

#include "stretto/tensors/world.hpp"

namespace stretto::detail::inline tensors {

/// While one lives, this thread's large CPU tensors are pooled as by pool_host_memory().
class PooledAllocations {
 public:
  PooledAllocations();
  ~PooledAllocations();
  PooledAllocations(const PooledAllocations&) = delete;
  PooledAllocations& operator=(const PooledAllocations&) = delete;

  /// The bytes that this thread has taken from the pool, less those that it has given back.
  static std::int64_t balance();
  /// Returns what the pool keeps to the system, unless the program has asked for the pool.
  static void give_back();
};

/// It rises and falls with the tensors that are alive. On a CPU, only with the pooled ones.
double live_tensor_bytes(const World& world);

/// These two include what the allocators keep for reuse.
double held_bytes(const World& world);
double peak_held_bytes(const World& world);

/// What is free on this rank's device, divided by the ranks that share it. Every rank calls it.
double share_of_free_bytes(const World& world);

}  // namespace stretto::detail::inline tensors
