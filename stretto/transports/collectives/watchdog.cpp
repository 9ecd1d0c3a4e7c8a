#include "stretto/transports/collectives/watchdog.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace stretto::detail::inline transports {

Watchdog::Watch::Watch(Watchdog& watchdog, std::function<std::string()> describe)
    : watchdog_(watchdog),
      place_(watchdog.waits_.insert(watchdog.waits_.end(),
                                    {watchdog.parts_.loop.now(), std::move(describe)})) {
  if (!watchdog.is_armed_) watchdog.check();
}

Watchdog::Watch::~Watch() {
  watchdog_.waits_.erase(place_);
  watchdog_.last_end_ = watchdog_.parts_.loop.now();
}

void Watchdog::check() {
  is_armed_ = !waits_.empty();
  if (!is_armed_) return;
  const TimePoint deadline = later(std::max(last_end_, waits_.front().since), parts_.stall_timeout);
  if (parts_.loop.now() < deadline) {
    timer_ = parts_.loop.call_at(deadline, [this] { check(); });
    return;
  }
  parts_.system.fail(std::make_exception_ptr(
      StallError(fmt::format("rank {} waited {:g} s {}", parts_.rank,
                             to_seconds(parts_.stall_timeout), waits_.front().describe()))));
}

}  // namespace stretto::detail::inline transports
