// Ranks as messages name them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline transports {

/// As in "ranks 0, 1, 2". A long list is cut short.
inline std::string describe_ranks(const std::vector<Rank>& ranks) {
  constexpr std::size_t shown = 8;
  if (ranks.size() <= shown) {
    return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
  }
  return fmt::format("ranks {} and {} more", fmt::join(std::span(ranks).first(shown), ", "),
                     ranks.size() - shown);
}

}  // namespace stretto::detail::inline transports
