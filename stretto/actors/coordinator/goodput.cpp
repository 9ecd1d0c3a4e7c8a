#include "stretto/actors/coordinator/goodput.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

namespace stretto::detail::inline actors {
namespace {

constexpr std::size_t longest_history = 1024;

}  // namespace

void Goodput::restored(std::int64_t to, Duration now) {
  // A program may have one checkpointer after another, each with steps of its own.
  const bool is_restart = has_begun && !is_stepping;
  (is_restart ? restarting : starting) += now - std::exchange(mark, now);
  if (const auto above = history.upper_bound(to); is_restart && above != history.end()) {
    Duration kept = above->second;
    if (above != history.begin()) {
      const auto& [below, before] = *std::prev(above);
      kept = before + ((kept - before) / (above->first - below) * (to - below));
    }
    lost += std::exchange(useful, kept) - kept;
  }
  history.erase(history.upper_bound(to), history.end());
  history[step = to] = useful;
  has_begun = is_stepping = true;
}

void Goodput::stepped(std::int64_t to, Duration held_up, Duration now) {
  const Duration passed = now - std::exchange(mark, now);
  saving += std::min(held_up, passed);
  useful += passed - std::min(held_up, passed);
  if (history.size() >= longest_history) {
    std::erase_if(history,
                  [is_odd = true](const auto& /*each*/) mutable { return is_odd = !is_odd; });
  }
  history[step = to] = useful;
}

void Goodput::interrupted(bool is_planned, Duration now) {
  if (std::exchange(is_stepping, false))
    (is_planned ? saving : lost) += now - std::exchange(mark, now);
}

std::string Goodput::describe(Duration now) const {
  if (!has_begun) return "";
  const Duration total = useful + starting + saving + lost + restarting + (now - mark);
  const auto share = [&](Duration part) { return 100 * to_seconds(part) / to_seconds(total); };
  return fmt::format(
      "goodput {:.1f}% of {:.0f} s; starting {:.1f}%, saving {:.1f}%, lost work {:.1f}%, "
      "restarting {:.1f}%, since step {} {:.1f}%",
      share(useful), to_seconds(total), share(starting), share(saving), share(lost),
      share(restarting), step, share(now - mark));
}

}  // namespace stretto::detail::inline actors
