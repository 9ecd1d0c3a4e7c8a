// Batches of about equal cost from samples of uneven length, as fairseq's --max-tokens makes them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "stretto/training/indices.hpp"

namespace stretto {

/// Sorts the samples by length and cuts them into batches, each as large as it can be while its
/// samples, padded to the longest, hold at most `max_tokens`. An empty sample counts as one token,
/// and one that is longer than the budget is an error.
///
/// Every rank gets the same result. A Sampler over these batches shuffles and deals them.
std::vector<Indices> batch_by_tokens(std::span<const std::int64_t> lengths,
                                     std::int64_t max_tokens);

}  // namespace stretto
