// The memory of a host that outlives its ranks, as a rank sees it. Local rank i writes shelves 2i
// and 2i+1, and any rank of the host may read any. Loop thread only.
#pragma once

#include <cstddef>

#include "stretto/runtime/buffer.hpp"

namespace stretto::detail {

constexpr int shelves_per_rank = 2;

class Shelves {
 public:
  virtual ~Shelves() = default;

  /// There may be more than the host's ranks write, if it once had more ranks.
  virtual int count() const = 0;
  /// All of the shelf. It may be empty.
  virtual Buffer open(int shelf) = 0;
  /// What it holds stays, as far as it fits, and what it gains is zero. Throws Error.
  virtual Buffer resize(int shelf, std::size_t bytes) = 0;
  /// How much more memory the host's processes may take.
  virtual std::size_t free_bytes() const = 0;
  virtual std::size_t max_shelf_bytes() const = 0;
  /// As Snapshots::let_go, for a part of a shelf that starts on a page.
  virtual void let_go(const Buffer& /*part*/) const {}
};

}  // namespace stretto::detail
