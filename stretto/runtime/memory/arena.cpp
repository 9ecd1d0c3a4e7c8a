#include "stretto/runtime/memory/arena.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <ranges>
#include <utility>

#include <sys/mman.h>

namespace stretto::detail::inline runtime {
namespace {

constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;
constexpr std::size_t line_bytes = 64;

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace

Arena::~Arena() {
  std::size_t bytes = 0;
  for (const auto& [data, block] : blocks_ | std::views::reverse) {
    bytes += block.bytes;
    if (block.starts_segment) munmap(data, std::exchange(bytes, 0));
  }
}

// The odd line keeps tensors whose sizes are powers of two out of each other's cache sets.
std::size_t Arena::block_bytes(std::size_t bytes) {
  return round_up(bytes, line_bytes) | line_bytes;
}

void* Arena::allocate(std::size_t bytes) {
  if (bytes > std::numeric_limits<std::size_t>::max() / 2) return nullptr;
  bytes = block_bytes(bytes);
  const std::scoped_lock lock(mutex_);
  auto best = free_by_size_.lower_bound({bytes, nullptr});
  if (best == free_by_size_.end()) {
    if (!grow(bytes)) return nullptr;
    best = free_by_size_.lower_bound({bytes, nullptr});
  }
  const auto [room, data] = free_by_size_.extract(best).value();
  Block& block = blocks_.at(data);
  block.bytes = bytes;
  block.is_free = false;
  if (room > bytes) {
    blocks_.emplace(data + bytes, Block{.bytes = room - bytes});
    free_by_size_.emplace(room - bytes, data + bytes);
  }
  return data;
}

std::size_t Arena::free(void* data) {
  const std::scoped_lock lock(mutex_);
  const auto block = blocks_.find(static_cast<std::byte*>(data));
  if (block == blocks_.end()) return 0;
  const std::size_t bytes = block->second.bytes;
  block->second.is_free = true;
  free_by_size_.emplace(bytes, block->first);
  absorb_next(block);
  if (!block->second.starts_segment) absorb_next(std::prev(block));
  return bytes;
}

void Arena::absorb_next(Blocks::iterator block) {
  const auto next = std::next(block);
  if (next == blocks_.end() || next->second.starts_segment) return;
  if (!block->second.is_free || !next->second.is_free) return;
  free_by_size_.erase({block->second.bytes, block->first});
  free_by_size_.erase({next->second.bytes, next->first});
  block->second.bytes += next->second.bytes;
  free_by_size_.emplace(block->second.bytes, block->first);
  blocks_.erase(next);
}

// Unused segments, which were too small, are unmapped first. So the arena does not keep every size
// that it has outgrown.
bool Arena::grow(std::size_t bytes) {
  unmap_unused();
  bytes = round_up(std::max(bytes, segment_bytes_), huge_page_bytes);
  void* const mapped = mmap(nullptr, bytes + huge_page_bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return false;
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t lead = round_up(address, huge_page_bytes) - address;
  std::byte* const start = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + bytes, huge_page_bytes - lead);
  madvise(start, bytes, MADV_HUGEPAGE);

  blocks_.emplace(start, Block{.bytes = bytes, .starts_segment = true});
  free_by_size_.emplace(bytes, start);
  mapped_bytes_ += bytes;
  return true;
}

void Arena::unmap_unused() {
  std::erase_if(free_by_size_, [this](const auto& free) {
    const auto [bytes, data] = free;
    const auto block = blocks_.find(data);
    const auto next = std::next(block);
    const bool ends_segment = next == blocks_.end() || next->second.starts_segment;
    if (!block->second.starts_segment || !ends_segment) return false;
    munmap(data, bytes);
    mapped_bytes_ -= bytes;
    blocks_.erase(block);
    return true;
  });
}

void Arena::trim() {
  const std::scoped_lock lock(mutex_);
  unmap_unused();
  for (const auto& [bytes, data] : free_by_size_) {
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    const std::size_t lead = round_up(address, huge_page_bytes) - address;
    if (bytes <= lead) continue;
    madvise(data + lead, (bytes - lead) / huge_page_bytes * huge_page_bytes, MADV_DONTNEED);
  }
}

std::size_t Arena::mapped_bytes() const {
  const std::scoped_lock lock(mutex_);
  return mapped_bytes_;
}

}  // namespace stretto::detail::inline runtime
