// The one definition of how samples are shuffled. It depends on the seed and the epoch alone.
#pragma once

#include <cstdint>
#include <optional>

#include "stretto/training/indices.hpp"

namespace stretto::detail::inline training {

/// The permutation of PyTorch's Python DistributedSampler. Without a seed, 0 to `count` - 1.
Indices epoch_order(std::int64_t count, std::optional<std::uint64_t> seed, std::int64_t epoch);

}  // namespace stretto::detail::inline training
