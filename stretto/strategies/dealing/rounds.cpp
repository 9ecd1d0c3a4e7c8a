#include "stretto/strategies/dealing/rounds.hpp"

#include <algorithm>
#include <queue>

namespace stretto::detail::inline strategies {
namespace {

/// An even deal overlaps its transfers with its passes, and measurements are noisy.
constexpr double most_of_even = 0.85;

}  // namespace

// Each microbatch goes to the rank that would finish it first, until that rank can hold no more.
std::vector<Round> deal_by_speed(std::int64_t count, const std::vector<double>& seconds,
                                 int most_held) {
  const auto ranks = static_cast<int>(seconds.size());
  if (count <= ranks || most_held < 2) return {};
  std::vector<Round> rounds;
  double total = 0;
  for (std::int64_t left = count; left > 0;) {
    Round& round = rounds.emplace_back(ranks, rounds.empty() ? 1 : 0);
    left -= std::int64_t{ranks} * round.front();
    using End = std::pair<double, int>;
    const auto next_end = [&](int rank) { return End((round[rank] + 1) * seconds[rank], rank); };
    std::priority_queue<End, std::vector<End>, std::greater<>> ends;
    for (int rank = 0; rank < ranks; ++rank) ends.push(next_end(rank));
    for (; left > 0 && round[ends.top().second] < most_held; --left) {
      const int rank = ends.top().second;
      ends.pop();
      ++round[rank];
      ends.push(next_end(rank));
    }
    double longest = 0;
    for (int rank = 0; rank < ranks; ++rank)
      longest = std::max(longest, round[rank] * seconds[rank]);
    total += longest;
  }
  double even = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const std::int64_t share = (count - rank + ranks - 1) / ranks;
    even = std::max(even, static_cast<double>(share) * seconds[rank]);
  }
  return total <= most_of_even * even ? rounds : std::vector<Round>{};
}

}  // namespace stretto::detail::inline strategies
