// Which elements of a whole tensor a rank has. Tensor ranks cut its row-major order into regular
// runs, and a shard is a range of the elements in one rank's runs. It includes no LibTorch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>

namespace stretto::detail::inline strategies {

struct Slice {
  /// Runs of `run` elements begin at `offset`, and every `stride` after it.
  std::int64_t offset = 0;
  std::int64_t run = 1;
  std::int64_t stride = 1;
  /// Counted among the elements of those runs.
  std::int64_t first = 0;
  std::int64_t count = 0;

  static Slice whole(std::int64_t elements) {
    const std::int64_t run = std::max<std::int64_t>(elements, 1);
    return {.run = run, .stride = run, .count = elements};
  }

  std::int64_t end() const { return first + count; }
  /// `skip` is counted from `first`.
  Slice part(std::int64_t skip, std::int64_t length) const {
    return {offset, run, stride, first + skip, length};
  }
  /// Where an element of the runs lies in the whole tensor.
  std::int64_t place_of(std::int64_t index) const {
    return offset + (index / run * stride) + (index % run);
  }
  /// How many elements of the runs lie before that place.
  std::int64_t count_before(std::int64_t place) const {
    const std::int64_t past = std::max<std::int64_t>(place - offset, 0);
    return (past / stride * run) + std::min(past % stride, run);
  }
};

/// Calls `visit(in_one, in_other, count)` for each stretch that two slices of a tensor share. Each
/// position is counted from its slice's `first`.
template <class Visit>
void for_each_overlap(const Slice& one, const Slice& other, Visit visit) {
  const bool have_equal_runs =
      std::tie(one.offset, one.run, one.stride) == std::tie(other.offset, other.run, other.stride);
  for (std::int64_t index = one.first; index < one.end();) {
    const std::int64_t place = one.place_of(index);
    const std::int64_t match = std::max(other.count_before(place), other.first);
    if (match >= other.end()) return;
    if (other.place_of(match) > place) {
      index = one.count_before(other.place_of(match));
      continue;
    }
    std::int64_t count = std::min(one.end() - index, other.end() - match);
    if (!have_equal_runs) {
      count = std::min({count, one.run - (index % one.run), other.run - (match % other.run)});
    }
    visit(index - one.first, match - other.first, count);
    index += count;
  }
}

}  // namespace stretto::detail::inline strategies
