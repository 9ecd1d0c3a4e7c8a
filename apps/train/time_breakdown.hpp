// Where one rank's time goes. Every moment belongs to one activity, so the parts add up.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline apps {

enum class Activity : std::uint8_t { starting, passes, update, waiting, evaluation, saving, other };

std::string_view name_of(Activity activity);

class TimeBreakdown {
 public:
  /// `waited` is how long the rank has waited for others so far.
  struct Reading {
    TimePoint time;
    Duration waited{};
  };

  explicit TimeBreakdown(TimePoint start) : last_{start} {}

  /// Ends the previous activity. Time that the passes or the update spent waiting for other ranks
  /// is counted as `waiting`.
  void enter(Activity activity, Reading now);

  Duration total() const;
  /// A newline and a line for each activity that took any time.
  std::string table() const;

 private:
  Duration& spent_on(Activity activity) { return spent_.at(static_cast<std::size_t>(activity)); }

  Activity current_ = Activity::starting;
  Reading last_;
  std::array<Duration, static_cast<std::size_t>(Activity::other) + 1> spent_{};
};

/// "0.25 s", "1:39" or "2:00:05".
std::string time_text(Duration time);

}  // namespace stretto::detail::inline apps
