// The double's memory, and its check for races. Each stream has a vector clock, and two uses of a
// byte, one of them a write, must be ordered by those clocks. So a race is found whatever the
// timing.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "stretto/runtime/buffer.hpp"

namespace stretto::gpu_double {

[[noreturn]] void reject(const std::string& fault);

/// For each stream, how many of its pieces of work come before.
class Clock {
 public:
  std::uint64_t of(std::size_t stream) const { return stream < ticks_.size() ? ticks_[stream] : 0; }
  std::uint64_t tick(std::size_t stream);
  void merge(const Clock& other);

 private:
  std::vector<std::uint64_t> ticks_;
};

struct Access {
  const void* address = nullptr;
  std::size_t bytes = 0;
  bool writes = false;
};

struct Block {
  struct Use {
    std::uintptr_t begin;
    std::uintptr_t end;
    bool writes;
    std::size_t stream;
    std::uint64_t tick;
    std::string what;
  };

  std::byte* bytes_at(const void* inside) const;
  /// By the latest work on `stream`.
  void use(const Access& access, std::size_t stream, const Clock& clock, const std::string& what);
  /// Rejects a use that may still run when `clock` is reached.
  void expect_idle(const Clock& clock) const;

  std::uintptr_t address = 0;
  Buffer contents;
  /// None for pinned memory.
  std::optional<int> gpu;
  /// The stream on which LibTorch's allocator would hand it out again at once.
  std::optional<std::size_t> home;
  /// Those that the allocator would wait for first.
  std::set<std::size_t> recorded;
  std::vector<Use> uses;
};

/// A GPU's addresses are never used twice, and the host crashes if it follows one.
class Memory {
 public:
  /// Filled with bytes that are NaN in every floating type.
  std::shared_ptr<Block> allocate(std::size_t bytes, std::optional<int> gpu);
  /// Of memory that the caller owns. Rejects pages that are pinned already.
  void pin(void* address, std::size_t bytes);
  std::shared_ptr<Block> release(const void* address);
  std::size_t pinned_bytes() const;
  /// Null for pageable host memory.
  std::shared_ptr<Block> find(const void* address, std::size_t bytes = 1) const;

 private:
  static constexpr std::uintptr_t first_gpu_address = std::uintptr_t{1} << 60;

  std::map<std::uintptr_t, std::shared_ptr<Block>> blocks_;
  std::uintptr_t next_gpu_address_ = first_gpu_address;
};

}  // namespace stretto::gpu_double
