#include "stretto/training/metrics/trace_file.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <ranges>
#include <tuple>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline training {
namespace {

using Slice = RankTrace::Slice;
using Limits = std::numeric_limits<std::int64_t>;

constexpr std::size_t longest_name = 100;
/// The caller's thread comes first, and then the lanes by name.
constexpr std::array<std::string_view, 3> leading_tracks{"program", "compute", "waiting"};

// No rank leaves a barrier before another has come, which bounds the difference of their clocks
// from both sides. Ranks of one host share a clock, and for them 0 is within the bounds.
std::int64_t clock_offset(const RankTrace& rank, const RankTrace& first) {
  std::int64_t least = Limits::min();
  std::int64_t most = Limits::max();
  for (std::size_t index = 0; index < rank.barriers.size(); ++index) {
    least = std::max(least, first.barriers[index].came - rank.barriers[index].left);
    most = std::min(most, first.barriers[index].left - rank.barriers[index].came);
  }
  return least <= 0 && most >= 0 ? 0 : std::midpoint(least, most);
}

/// Returns when the first slice that is left begins.
std::int64_t align(std::vector<RankTrace>& ranks) {
  std::int64_t whole_from = Limits::min();
  for (RankTrace& rank : ranks) {
    const std::int64_t offset = clock_offset(rank, ranks.front());
    for (Slice& slice : rank.slices) {
      slice.begin += offset;
      slice.end += offset;
    }
    if (rank.is_cut) whole_from = std::max(whole_from, rank.slices.front().end);
  }
  std::int64_t origin = Limits::max();
  for (RankTrace& rank : ranks) {
    std::erase_if(rank.slices, [&](const Slice& slice) { return slice.end < whole_from; });
    for (const Slice& slice : rank.slices) origin = std::min(origin, slice.begin);
  }
  return origin;
}

/// Slices of one row either follow each other or nest, or Perfetto would drop some.
struct Row {
  bool take(const Slice& slice) {
    while (!open.empty() && open.back() <= slice.begin) open.pop_back();
    if (!open.empty() && open.back() < slice.end) return false;
    open.push_back(slice.end);
    slices.push_back(&slice);
    return true;
  }

  std::vector<const Slice*> slices;
  /// The ends of those that the next may lie within.
  std::vector<std::int64_t> open;
};

std::vector<Row> rows_of(std::vector<Slice>& slices) {
  std::ranges::sort(slices, {}, [](const Slice& slice) {
    const auto place = std::ranges::find(leading_tracks, slice.track) - leading_tracks.begin();
    return std::tuple(place, std::string_view(slice.track), slice.begin, -slice.end);
  });
  std::vector<Row> rows;
  std::size_t first = 0;
  for (const Slice& slice : slices) {
    if (!rows.empty() && rows.back().slices.front()->track != slice.track) first = rows.size();
    std::size_t row = first;
    while (row < rows.size() && !rows[row].take(slice)) ++row;
    if (row == rows.size()) rows.emplace_back().take(slice);
  }
  return rows;
}

std::string label(const char* kind, std::size_t process, std::size_t thread,
                  std::string_view name) {
  return json_compact(
      {{"ph", "M"}, {"name", kind}, {"pid", process}, {"tid", thread}, {"args", {{"name", name}}}});
}

double microseconds(std::int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1000; }

}  // namespace

RankTrace share_of(const std::deque<Span>& spans, int ranks) {
  const std::size_t kept = std::min(spans.size(), most_traced_spans / ranks);
  RankTrace trace{.is_cut = kept < spans.size()};
  for (const Span& span : spans | std::views::drop(spans.size() - kept)) {
    trace.slices.push_back({span.track, span.name.substr(0, longest_name),
                            span.begin.time_since_epoch().count(),
                            span.end.time_since_epoch().count()});
  }
  return trace;
}

// Perfetto takes an id of 0 for the idle task, and a thread with its process's id for the main one.
std::string trace_json(std::vector<RankTrace> ranks) {
  const std::int64_t origin = align(ranks);
  // Each becomes text at once, since the whole trace as one value would take far more memory.
  std::vector<std::string> events;
  std::size_t thread = ranks.size();
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const std::size_t process = rank + 1;
    events.push_back(
        label("process_name", process, 0, fmt::format("rank {} ({})", rank, ranks[rank].host)));
    for (const Row& row : rows_of(ranks[rank].slices)) {
      events.push_back(label("thread_name", process, ++thread, row.slices.front()->track));
      for (const Slice* slice : row.slices) {
        events.push_back(json_compact({{"ph", "X"},
                                       {"cat", slice->track},
                                       {"name", slice->name},
                                       {"pid", process},
                                       {"tid", thread},
                                       {"ts", microseconds(slice->begin - origin)},
                                       {"dur", microseconds(slice->end - slice->begin)}}));
      }
    }
  }
  return fmt::format("{{\"traceEvents\":[\n{}\n]}}\n", fmt::join(events, ",\n"));
}

}  // namespace stretto::detail::inline training
