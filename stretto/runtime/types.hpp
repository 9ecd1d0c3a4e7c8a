// The units that every layer shares.
#pragma once

#include <chrono>

namespace stretto {

/// A process's number in its job, from 0.
using Rank = int;

using Duration = std::chrono::nanoseconds;

/// A moment on a loop's clock, which is virtual in the simulator.
using TimePoint = std::chrono::time_point<std::chrono::steady_clock, Duration>;

namespace detail::inline runtime {

constexpr double to_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

/// Saturates, so that Duration::max() is a very long time and not an overflow.
constexpr TimePoint later(TimePoint start, Duration delay) {
  return delay > TimePoint::max() - start ? TimePoint::max() : start + delay;
}

/// Seconds since 1970, for what is written to files.
inline double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace detail::inline runtime
}  // namespace stretto
