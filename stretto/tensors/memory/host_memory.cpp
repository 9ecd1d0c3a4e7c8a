#include "stretto/tensors/host_memory.hpp"

#include <atomic>

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <pthread.h>

#include "stretto/runtime/memory/arena.hpp"
#include "stretto/tensors/memory/memory_use.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto {
namespace {

// malloc is quicker below this, and keeps such blocks by itself.
constexpr std::size_t least_pooled_bytes = 16 << 10;

std::atomic<bool> pools_always = false;
thread_local int open_scopes = 0;
thread_local std::int64_t balance_bytes = 0;

/// Leaves what it does not pool to the allocator that it has replaced.
class PoolAllocator final : public c10::Allocator {
 public:
  /// It is never destroyed: tensors with static lifetime may be freed after main.
  static PoolAllocator& installed() {
    static auto* const allocator = [] {
      auto* const made = new PoolAllocator;
      const auto unlock = [] { installed().arena_.mutex().unlock(); };
      pthread_atfork([] { installed().arena_.mutex().lock(); }, unlock, unlock);
      c10::SetCPUAllocator(made);
      // What malloc has kept, as of a model that is in shards by now, would lie idle beside it.
      malloc_trim(0);
      return made;
    }();
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    const bool pools = bytes >= least_pooled_bytes && (pools_always || open_scopes > 0);
    void* const data = pools ? arena_.allocate(bytes) : nullptr;
    // Without memory, it is LibTorch's own allocator that reports it.
    if (!data) return usual_.allocate(bytes);
    balance_bytes += static_cast<std::int64_t>(detail::Arena::block_bytes(bytes));
    detail::report_allocation(data, bytes);
    return {data, data, &release, c10::kCPU};
  }

  void trim() { arena_.trim(); }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  // LibTorch's raw interface brings every block here, even one from before this allocator.
  static void release(void* data) {
    const std::size_t bytes = installed().arena_.free(data);
    if (bytes == 0) return installed().usual_.raw_deallocate(data);
    balance_bytes -= static_cast<std::int64_t>(bytes);
    detail::report_release(data);
  }

  c10::Allocator& usual_ = *c10::GetCPUAllocator();
  detail::Arena arena_;
};

}  // namespace

void pool_host_memory() {
  PoolAllocator::installed();
  pools_always = true;
}

detail::PooledAllocations::PooledAllocations() {
  PoolAllocator::installed();
  ++open_scopes;
}

detail::PooledAllocations::~PooledAllocations() { --open_scopes; }

void detail::PooledAllocations::give_back() {
  if (!pools_always) PoolAllocator::installed().trim();
}

std::int64_t detail::PooledAllocations::balance() { return balance_bytes; }

}  // namespace stretto
