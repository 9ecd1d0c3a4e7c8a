// Host memory for blocks that come and go in the same pattern again and again, as a training step's
// do. What is freed stays mapped, on huge pages where the kernel has them, so a step faults in no
// page. Any thread may call it.
#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>

namespace stretto::detail::inline runtime {

class Arena {
 public:
  /// Blocks share segments of this size, and a larger block has one to itself. Pages cost nothing
  /// until they are touched, and the smallest gap that fits is filled first.
  explicit Arena(std::size_t segment_bytes = std::size_t{1} << 30)
      : segment_bytes_(segment_bytes) {}
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Aligned to 64 bytes. Null if the system has no more.
  void* allocate(std::size_t bytes);
  /// Returns the size of the block, or 0 if `data` is not one of this arena's.
  std::size_t free(void* data);
  /// Gives the pages of all free blocks back to the system.
  void trim();
  /// The size that a block for that many bytes has.
  static std::size_t block_bytes(std::size_t bytes);

  std::size_t mapped_bytes() const;

  /// Hold it across fork(), or the child may find it held by a thread that it does not have.
  std::mutex& mutex() { return mutex_; }

 private:
  struct Block {
    std::size_t bytes = 0;
    bool starts_segment = false;
    bool is_free = true;
  };
  using Blocks = std::map<std::byte*, Block>;

  bool grow(std::size_t bytes);
  void unmap_unused();
  void absorb_next(Blocks::iterator block);

  const std::size_t segment_bytes_;
  mutable std::mutex mutex_;
  // They tile the segments, and no two free ones of a segment are neighbours.
  Blocks blocks_;
  std::set<std::pair<std::size_t, std::byte*>> free_by_size_;
  std::size_t mapped_bytes_ = 0;
};

}  // namespace stretto::detail::inline runtime
