// What a run tells the person who watches it. A few lines stay as a history; on a terminal, a bar
// is redrawn in place below them.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

#include "apps/settings/record.hpp"
#include "apps/settings/settings.hpp"

namespace stretto::detail::inline apps {

/// "1:39" or "2:00:05".
std::string clock_time(double seconds);

class Progress {
 public:
  Progress(const TrainSettings& settings, std::FILE* output, bool on_terminal);

  void stepped(const StepMetrics& metrics);
  /// Prints a line that stays above the bar.
  void say(std::string_view line);
  /// Prints bytes from a model, without any that could control the terminal.
  void quote(std::string_view bytes);

 private:
  void write(const std::string& text);
  std::string count_for(const StepMetrics& metrics) const;
  std::string speed_for(const StepMetrics& metrics) const;
  std::string bar_for(const StepMetrics& metrics) const;
  std::string line_for(const StepMetrics& metrics) const;

  std::FILE* output_;
  bool on_terminal_;
  std::int64_t steps_;
  std::int64_t tokens_per_step_;
  std::int64_t steps_seen_ = 0;
  /// A moving mean of the time of a step.
  double step_seconds_ = 0;
  /// The time since the last line that stayed.
  double recent_seconds_ = 0;
  double seconds_since_drawn_ = 0;
  bool last_was_skipped_ = false;
};

}  // namespace stretto::detail::inline apps
