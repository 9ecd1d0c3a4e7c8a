// A rank's view of the memory that its host's agent holds for snapshots, and that outlives the
// ranks. Local rank i writes regions 2i and 2i+1, and any rank of the host may read any. Loop
// thread only.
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
  /// Returns the whole region, which may be empty.
  virtual Buffer open(int region) = 0;
  /// Keeps the contents as far as they fit, and fills new room with zeros. Throws Error.
  virtual Buffer resize(int region, std::size_t bytes) = 0;
  /// How much more memory the host's processes may take.
  virtual std::size_t free_bytes() const = 0;
  virtual std::size_t max_region_bytes() const = 0;
  /// As Snapshots::release_pages, for a part of a region that starts on a page.
  virtual void release_pages(const Buffer& /*part*/) const {}
};

}  // namespace stretto::detail::inline actors
