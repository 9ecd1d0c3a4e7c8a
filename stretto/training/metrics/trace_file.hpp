// The spans of all ranks as one file for Perfetto, in Chrome's Trace Event Format. A rank is a
// process there, and each of its tracks one thread or more.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "stretto/runtime/support/timeline.hpp"

namespace stretto::detail::inline training {

/// Of all ranks together. It bounds a file to some tens of megabytes.
constexpr std::size_t most_traced_spans = 200'000;

/// Times are in nanoseconds, on the rank's own clock.
struct RankTrace {
  struct Slice {
    std::string track;
    std::string name;
    std::int64_t begin = 0;
    std::int64_t end = 0;
  };
  /// When the rank came to a barrier, and when it left.
  struct Barrier {
    std::int64_t came = 0;
    std::int64_t left = 0;
  };

  std::string host;
  std::vector<Slice> slices;
  /// The same barriers on every rank.
  std::vector<Barrier> barriers;
  /// Older spans were dropped.
  bool is_cut = false;
};

/// A rank's share of the bound: its newest spans, with long names cut short.
RankTrace share_of(const std::deque<Span>& spans, int ranks);

/// All on the first rank's clock, over the time for which no rank has dropped any.
std::string trace_json(std::vector<RankTrace> ranks);

}  // namespace stretto::detail::inline training
