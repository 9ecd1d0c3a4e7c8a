#include "stretto/strategies/dealing/verdict.hpp"

#include <algorithm>
#include <map>

namespace stretto::detail::inline strategies {

Verdict judge(const std::vector<std::vector<std::uint64_t>>& digests) {
  const auto always_gets = [](const std::vector<std::uint64_t>& own, std::uint64_t digest) {
    return std::ranges::count(own, digest) == std::ssize(own);
  };
  std::map<std::uint64_t, std::size_t> backers;
  std::size_t steady = 0;
  for (const auto& own : digests) {
    if (!always_gets(own, own.front())) continue;
    ++steady;
    ++backers[own.front()];
  }
  for (const auto& [digest, count] : backers) {
    // Of two ranks, the one that disagrees with itself is wrong.
    if (2 * count <= digests.size() && (digests.size() > 2 || steady > 1)) continue;
    const auto wrong = std::ranges::find_if_not(
        digests, [&](const auto& own) { return always_gets(own, digest); });
    return {Verdict::Kind::wrong_rank, static_cast<int>(wrong - digests.begin())};
  }
  return {steady == digests.size() ? Verdict::Kind::deadlock : Verdict::Kind::random};
}

}  // namespace stretto::detail::inline strategies
