#include "stretto/transports/collectives/watchdog.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace stretto::detail::inline transports {

Watchdog::Watch::Watch(Watchdog& watchdog, std::function<std::string()> describe,
                       std::optional<Duration> timeout)
    : watchdog_(watchdog),
      place_(watchdog.waits_.insert(watchdog.waits_.end(),
                                    {watchdog.parts_.loop.now(), std::move(describe), timeout})) {
  if (watchdog.deadline_of(*place_) < watchdog.next_check_) watchdog.check();
}

Watchdog::Watch::~Watch() {
  watchdog_.waits_.erase(place_);
  watchdog_.last_end_ = watchdog_.parts_.loop.now();
}

TimePoint Watchdog::deadline_of(const Wait& wait) const {
  return wait.timeout ? later(wait.since, *wait.timeout)
                      : later(std::max(last_end_, wait.since), parts_.stall_timeout);
}

void Watchdog::check() {
  const auto first =
      std::ranges::min_element(waits_, {}, [this](const Wait& wait) { return deadline_of(wait); });
  next_check_ = first == waits_.end() ? TimePoint::max() : deadline_of(*first);
  if (first == waits_.end()) return;
  if (parts_.loop.now() < next_check_) {
    timer_ = parts_.loop.call_at(next_check_, [this] { check(); });
    return;
  }
  const Duration waited = first->timeout.value_or(parts_.stall_timeout);
  parts_.system.fail(std::make_exception_ptr(StallError(
      fmt::format("rank {} waited {:g} s {}", parts_.rank, to_seconds(waited), first->describe()),
      first->timeout)));
}

}  // namespace stretto::detail::inline transports
