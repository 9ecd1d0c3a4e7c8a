// The memory of a host that outlives its ranks, as a rank sees it. Local rank i writes regions 2i
// and 2i+1, and any rank of the host may read any. Loop thread only.
#pragma once

#include <cstddef>

#include "stretto/runtime/buffer.hpp"

namespace stretto::detail::inline actors {

constexpr int regions_per_rank = 2;

class Regions {
 public:
  virtual ~Regions() = default;

  /// There may be more than the host's ranks write, if it once had more ranks.
  virtual int count() const = 0;
  /// All of the region. It may be empty.
  virtual Buffer open(int region) = 0;
  /// What it holds stays, as far as it fits, and what it gains is zero. Throws Error.
  virtual Buffer resize(int region, std::size_t bytes) = 0;
  /// How much more memory the host's processes may take.
  virtual std::size_t free_bytes() const = 0;
  virtual std::size_t max_region_bytes() const = 0;
  /// As Snapshots::let_go, for a part of a region that starts on a page.
  virtual void let_go(const Buffer& /*part*/) const {}
};

}  // namespace stretto::detail::inline actors
