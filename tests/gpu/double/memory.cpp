#include "tests/gpu/double/memory.hpp"

#include <bit>
#include <cstdlib>
#include <cstring>

#include <fmt/format.h>

namespace stretto::gpu_double {
namespace {

std::uintptr_t number_of(const void* address) { return std::bit_cast<std::uintptr_t>(address); }

std::string describe(const Block::Use& use) {
  return fmt::format("{} {} on stream {}", use.what, use.writes ? "writes" : "reads", use.stream);
}

}  // namespace

void reject(const std::string& fault) {
  fmt::print(stderr, "GPU double: {}\n", fault);
  std::_Exit(1);
}

std::uint64_t Clock::tick(std::size_t stream) {
  ticks_.resize(std::max(ticks_.size(), stream + 1));
  return ++ticks_[stream];
}

void Clock::merge(const Clock& other) {
  ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
  for (std::size_t stream = 0; stream < other.ticks_.size(); ++stream) {
    ticks_[stream] = std::max(ticks_[stream], other.ticks_[stream]);
  }
}

std::byte* Block::bytes_at(const void* inside) const {
  return contents.data + (number_of(inside) - address);
}

void Block::use(const Access& access, std::size_t stream, const Clock& clock,
                const std::string& what) {
  const std::uintptr_t begin = number_of(access.address);
  const Use now{begin, begin + access.bytes, access.writes, stream, clock.of(stream), what};
  std::erase_if(uses, [&](const Use& old) {
    if (old.end <= now.begin || now.end <= old.begin) return false;
    const bool is_ordered = old.tick <= clock.of(old.stream);
    if (!is_ordered && (old.writes || now.writes)) {
      reject(fmt::format("a race: {} what {}, and no event orders them", describe(now),
                         describe(old)));
    }
    // Whatever would race with the old use races with this one too.
    return is_ordered && now.begin <= old.begin && old.end <= now.end &&
           (now.writes || (!old.writes && old.stream == stream));
  });
  uses.push_back(now);
}

void Block::expect_idle(const Clock& clock) const {
  for (const Use& use : uses) {
    if (use.tick <= clock.of(use.stream) || recorded.contains(use.stream)) continue;
    reject("memory was freed, and could be reused, while " + describe(use));
  }
}

std::shared_ptr<Block> Memory::allocate(std::size_t bytes, std::optional<int> gpu) {
  constexpr std::size_t alignment = 512;
  auto block = std::make_shared<Block>();
  block->gpu = gpu;
  block->contents = Buffer::allocate(bytes);
  std::memset(block->contents.data, 0xff, bytes);
  block->address = gpu ? next_gpu_address_ : number_of(block->contents.data);
  if (gpu) next_gpu_address_ += ((bytes / alignment) + 2) * alignment;
  return blocks_[block->address] = block;
}

void Memory::pin(void* address, std::size_t bytes) {
  using detail::page_bytes;
  const std::uintptr_t begin = number_of(address);
  for (const auto& [start, block] : blocks_) {
    if (start / page_bytes <= (begin + bytes - 1) / page_bytes &&
        begin / page_bytes <= (start + block->contents.bytes - 1) / page_bytes) {
      reject("a page was pinned twice");
    }
  }
  blocks_[begin] = std::make_shared<Block>(begin, Buffer{static_cast<std::byte*>(address), bytes});
}

std::size_t Memory::pinned_bytes() const {
  std::size_t total = 0;
  for (const auto& [start, block] : blocks_) {
    const Buffer& contents = block->contents;
    if (!block->gpu) total += contents.owner ? std::bit_ceil(contents.bytes) : contents.bytes;
  }
  return total;
}

std::shared_ptr<Block> Memory::release(const void* address) {
  auto entry = blocks_.extract(number_of(address));
  if (!entry) reject("memory was freed that is not allocated");
  return entry.mapped();
}

std::shared_ptr<Block> Memory::find(const void* address, std::size_t bytes) const {
  const std::uintptr_t begin = number_of(address);
  if (const auto after = blocks_.upper_bound(begin); after != blocks_.begin()) {
    const std::shared_ptr<Block>& block = std::prev(after)->second;
    if (begin + bytes <= block->address + block->contents.bytes) return block;
  }
  if (begin >= first_gpu_address) reject("GPU memory was used past its end, or after it was freed");
  return nullptr;
}

}  // namespace stretto::gpu_double
