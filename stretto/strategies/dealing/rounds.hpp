// How many microbatches each data rank takes when their speeds differ. Pure functions.
//
// Ranks compute the microbatches of a round alone, hold their gradients, and then sum them in
// turns. Turn t has the t-th microbatch of each rank that has one, in the order of the ranks.
// Microbatches are numbered in that order, so the sum is that of one rank.
#pragma once

#include <cstdint>
#include <vector>

namespace stretto::detail::inline strategies {

/// By data rank.
using Round = std::vector<int>;

/// `seconds` is what a microbatch takes on each rank, and no rank holds more than `most_held`.
/// Every rank gets some. Empty unless that is clearly quicker than an even deal.
std::vector<Round> deal_by_speed(std::int64_t count, const std::vector<double>& seconds,
                                 int most_held);

}  // namespace stretto::detail::inline strategies
