// What follows when two ranks have got different gradients from one microbatch, and every rank has
// then computed it twice more. Pure functions.
#pragma once

#include <cstdint>
#include <vector>

namespace stretto::detail::inline strategies {

struct Verdict {
  enum class Kind : std::uint8_t {
    /// `rank` alone is at fault, or is the first of a minority.
    wrong_rank,
    /// Each rank agrees with itself, and no majority with each other.
    deadlock,
    /// Several ranks disagree with themselves, so the program is not deterministic.
    random
  };

  Kind kind = Kind::random;
  int rank = 0;
};

/// Takes the digests of all that each rank has got, which are not all the same.
Verdict judge(const std::vector<std::vector<std::uint64_t>>& digests);

}  // namespace stretto::detail::inline strategies
