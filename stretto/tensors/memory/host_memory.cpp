#include "stretto/tensors/host_memory.hpp"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include "stretto/runtime/memory/arena.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto {
namespace {

// malloc is quicker below this, and keeps such blocks by itself.
constexpr std::size_t least_pooled_bytes = 16 << 10;

// Never destroyed: tensors with static lifetime may be freed after main.
detail::Arena& arena() {
  static auto* const instance = new detail::Arena;
  return *instance;
}

// A block's first line says where it came from, since LibTorch's raw interface has one deleter.
struct alignas(64) Header {
  bool is_pooled;
};

void release(void* data) {
  if (!data) return;
  Header* const header = static_cast<Header*>(data) - 1;
  header->is_pooled ? arena().free(header) : detail::free_as_libtorch(header);
}

class PoolAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, &release, c10::kCPU};
    const std::size_t whole = std::max(bytes, bytes + sizeof(Header));
    void* const pooled = bytes < least_pooled_bytes ? nullptr : arena().allocate(whole);
    // Without memory, it is LibTorch's own allocator that reports it.
    void* const data =
        new (pooled ? pooled : detail::allocate_as_libtorch(whole)) Header{pooled != nullptr} + 1;
    return {data, data, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

void pool_host_memory() {
  static auto* const allocator = [] {
    const auto unlock = [] { arena().mutex().unlock(); };
    pthread_atfork([] { arena().mutex().lock(); }, unlock, unlock);
    return new PoolAllocator;
  }();
  c10::SetCPUAllocator(allocator);
}

}  // namespace stretto
