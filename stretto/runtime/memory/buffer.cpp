#include "stretto/runtime/buffer.hpp"

#include <algorithm>
#include <memory>
#include <new>

#include <sys/mman.h>

#include "stretto/runtime/error.hpp"

namespace stretto {

Buffer Buffer::allocate(std::size_t bytes) {
  static constexpr std::align_val_t alignment{64};
  std::shared_ptr<void> owner(::operator new(bytes, alignment),
                              [](void* memory) { ::operator delete(memory, alignment); });
  auto* data = static_cast<std::byte*>(owner.get());
  // Matrix kernels, and copies between processes, pay for each page that they cross.
  constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;
  void* start = data;
  if (std::size_t left = bytes; std::align(huge_page_bytes, huge_page_bytes, start, left)) {
    madvise(start, left - (left % huge_page_bytes), MADV_HUGEPAGE);
  }
  return {.data = data, .bytes = bytes, .owner = std::move(owner)};
}

Buffer Buffer::copy_of(std::span<const std::byte> source) {
  Buffer buffer = allocate(source.size());
  std::ranges::copy(source, buffer.data);
  return buffer;
}

Buffer Buffer::slice(std::size_t offset, std::size_t length) const {
  if (offset > bytes || length > bytes - offset) throw UsageError("a slice runs past its buffer");
  return {.data = data + offset, .bytes = length, .kind = kind, .owner = owner, .ready = ready};
}

}  // namespace stretto
