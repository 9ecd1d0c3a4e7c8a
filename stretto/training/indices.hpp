// What samplers and batchers give, and loaders take.
#pragma once

#include <cstdint>
#include <vector>

namespace stretto {

/// Some samples of a data set, by their numbers.
using Indices = std::vector<std::int64_t>;

}  // namespace stretto
