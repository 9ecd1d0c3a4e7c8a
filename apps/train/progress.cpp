#include "apps/train/progress.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "stretto/launch/console/console.hpp"
#include "stretto/training/formats/json.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr std::int64_t history_lines = 20;
constexpr double longest_silence_seconds = 30;
constexpr double redraw_seconds = 0.1;
constexpr std::int64_t bar_cells = 16;
/// The speed is a moving mean over about this many steps.
constexpr std::int64_t smoothed_steps = 50;

}  // namespace

std::string clock_time(double seconds) {
  const auto whole = static_cast<std::int64_t>(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

Progress::Progress(const TrainSettings& settings, std::FILE* output, bool on_terminal)
    : output_(output),
      on_terminal_(on_terminal),
      steps_(settings.steps),
      tokens_per_step_(settings.global_batch * settings.seq_len) {}

void Progress::stepped(const StepMetrics& metrics) {
  // The first step is slow, so the second takes its place.
  const auto weight = std::clamp<std::int64_t>(steps_seen_++, 1, smoothed_steps);
  step_seconds_ += (metrics.step_seconds - step_seconds_) / static_cast<double>(weight);
  recent_seconds_ += metrics.step_seconds;
  seconds_since_drawn_ += metrics.step_seconds;
  const std::int64_t interval = std::max<std::int64_t>(steps_ / history_lines, 1);
  const bool stays = metrics.step == 1 || metrics.step == steps_ || metrics.step % interval == 0 ||
                     metrics.val_loss || (metrics.skipped && !last_was_skipped_) ||
                     (!on_terminal_ && recent_seconds_ >= longest_silence_seconds);
  last_was_skipped_ = metrics.skipped;
  if (stays) {
    say(line_for(metrics));
    recent_seconds_ = 0;
  }
  if (on_terminal_ && metrics.step < steps_ && (stays || seconds_since_drawn_ >= redraw_seconds)) {
    write(passing_line(bar_for(metrics)));
    seconds_since_drawn_ = 0;
  }
}

void Progress::say(std::string_view line) {
  write(fmt::format("{}{}\n", on_terminal_ ? erase_line : "", line));
}

// A terminal or a pipe that has closed must not keep the run from saving.
void Progress::write(const std::string& text) {
  std::fputs(text.c_str(), output_);
  std::fflush(output_);
}

void Progress::quote(std::string_view bytes) {
  std::string text = valid_utf8(bytes);
  std::erase_if(text, [](unsigned char byte) {
    return (byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7f;
  });
  say(text);
}

std::string Progress::count_for(const StepMetrics& metrics) const {
  return fmt::format("{:>{}}/{}", metrics.step, fmt::formatted_size("{}", steps_), steps_);
}

std::string Progress::speed_for(const StepMetrics& metrics) const {
  return fmt::format("{:.0f} tokens/s  {} left",
                     static_cast<double>(tokens_per_step_) / std::max(step_seconds_, 1e-9),
                     clock_time(step_seconds_ * static_cast<double>(steps_ - metrics.step)));
}

std::string Progress::bar_for(const StepMetrics& metrics) const {
  const std::string done(bar_cells * metrics.step / steps_, '=');
  return fmt::format("[{:<{}}] {}  loss {:.4f}  {}", done + '>', bar_cells, count_for(metrics),
                     metrics.loss, speed_for(metrics));
}

std::string Progress::line_for(const StepMetrics& metrics) const {
  std::string line = fmt::format("step {}  loss {:.4f}  lr {:.2e}  {}", count_for(metrics),
                                 metrics.loss, metrics.lr, speed_for(metrics));
  if (metrics.val_loss) line += fmt::format("  val_loss {:.4f}", *metrics.val_loss);
  if (metrics.skipped) line += "  skipped: the gradient is not finite";
  return line;
}

}  // namespace stretto::detail::inline apps
