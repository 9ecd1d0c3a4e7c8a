#include "apps/train/time_breakdown.hpp"

#include <numeric>

#include <fmt/format.h>

#include "apps/train/progress.hpp"

namespace stretto::detail::inline apps {

std::string_view name_of(Activity activity) {
  constexpr std::array names{
      "starting", "forward and backward", "update", "waiting for ranks", "evaluating", "saving",
      "other"};
  return names.at(static_cast<std::size_t>(activity));
}

void TimeBreakdown::enter(Activity activity, Reading now) {
  const bool is_in_step = current_ == Activity::passes || current_ == Activity::update;
  const Duration waited = is_in_step ? now.waited - last_.waited : Duration();
  spent_on(Activity::waiting) += waited;
  spent_on(current_) += now.time - last_.time - waited;
  current_ = activity;
  last_ = now;
}

Duration TimeBreakdown::total() const { return std::reduce(spent_.begin(), spent_.end()); }

std::string TimeBreakdown::table() const {
  std::string lines;
  for (std::size_t index = 0; index < spent_.size(); ++index) {
    if (spent_.at(index) <= Duration()) continue;
    lines += fmt::format("\n  {:<20} {:>9} {:>5.1f}%", name_of(static_cast<Activity>(index)),
                         time_text(spent_.at(index)),
                         100 * to_seconds(spent_.at(index)) / to_seconds(total()));
  }
  return lines;
}

std::string time_text(Duration time) {
  const double seconds = to_seconds(time);
  return seconds < 60 ? fmt::format("{:.2f} s", seconds) : clock_time(seconds);
}

}  // namespace stretto::detail::inline apps
