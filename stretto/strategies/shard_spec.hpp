// How tensor ranks divide a parameter. Modules are built, initialised and loaded whole, and split
// only when an engine takes them, so their values never depend on the layout.
#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

namespace stretto::detail::inline strategies {

struct Range {
  std::int64_t begin = 0;
  std::int64_t count = 0;

  std::int64_t end() const { return begin + count; }
  at::Tensor of(const at::Tensor& flat) const { return flat.narrow(0, begin, count); }
};

struct TensorPlace {
  int rank = 0;
  int size = 1;

  /// This rank's share of `extent`. The first ranks take one more if it does not divide.
  Range share_of(std::int64_t extent) const {
    const std::int64_t each = extent / size;
    const std::int64_t spare = extent % size;
    return {(rank * each) + std::min<std::int64_t>(rank, spare), each + (rank < spare ? 1 : 0)};
  }
};

struct ShardSpec {
  std::int64_t dimension = 0;
  /// The dimension is this many equal matrices side by side, and a rank has a share of each.
  std::int64_t parts = 1;
  /// Above 1, every rank has the same number of whole runs of this length.
  std::int64_t head_size = 1;

  bool operator==(const ShardSpec&) const = default;

  /// A view of a rank's elements, in their order. It has one dimension more.
  at::Tensor view_of(const at::Tensor& whole, TensorPlace place) const {
    const Range share = place.share_of(whole.size(dimension) / parts);
    return whole.unflatten(dimension, {parts, -1}).narrow(dimension + 1, share.begin, share.count);
  }
};

}  // namespace stretto::detail::inline strategies
