#include "stretto/training/run/progress.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "stretto/training/formats/json.hpp"

namespace stretto::detail {
namespace {

constexpr std::int64_t history_lines = 20;
constexpr double longest_silence_seconds = 30;
constexpr double redraw_seconds = 0.1;
constexpr std::string_view erase_line = "\x1b[K";

std::string clock_time(double seconds) {
  const auto whole = static_cast<std::int64_t>(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

Progress::Progress(const TrainSettings& settings, std::FILE* output, bool on_terminal)
    : output_(output),
      on_terminal_(on_terminal),
      steps_(settings.steps),
      tokens_per_step_(settings.global_batch * settings.seq_len) {}

void Progress::stepped(const StepMetrics& metrics) {
  ++recent_steps_;
  recent_seconds_ += metrics.step_seconds;
  seconds_since_drawn_ += metrics.step_seconds;
  const std::int64_t interval = std::max<std::int64_t>(steps_ / history_lines, 1);
  const bool stays = metrics.step == 1 || metrics.step == steps_ || metrics.step % interval == 0 ||
                     metrics.val_loss || (metrics.skipped && !last_was_skipped_) ||
                     (!on_terminal_ && recent_seconds_ >= longest_silence_seconds);
  last_was_skipped_ = metrics.skipped;
  if (stays) {
    say(line_for(metrics));
    recent_steps_ = 0;
    recent_seconds_ = 0;
  } else if (on_terminal_ && seconds_since_drawn_ >= redraw_seconds) {
    fmt::print(output_, "{}{}\r", erase_line, line_for(metrics));
    std::fflush(output_);
    seconds_since_drawn_ = 0;
  }
}

void Progress::say(std::string_view line) {
  fmt::print(output_, "{}{}\n", on_terminal_ ? erase_line : "", line);
  std::fflush(output_);
}

void Progress::quote(std::string_view bytes) {
  std::string text = valid_utf8(bytes);
  std::erase_if(text, [](unsigned char byte) {
    return (byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7f;
  });
  say(text);
}

std::string Progress::line_for(const StepMetrics& metrics) const {
  const double pace = std::max(recent_seconds_, 1e-9) / static_cast<double>(recent_steps_);
  std::string line =
      fmt::format("step {:>{}}/{}  loss {:.4f}  lr {:.2e}  {:.0f} tokens/s  {} left", metrics.step,
                  fmt::formatted_size("{}", steps_), steps_, metrics.loss, metrics.lr,
                  static_cast<double>(tokens_per_step_) / pace,
                  clock_time(pace * static_cast<double>(steps_ - metrics.step)));
  if (metrics.val_loss) line += fmt::format("  val_loss {:.4f}", *metrics.val_loss);
  if (metrics.skipped) line += "  skipped: the gradient is not finite";
  return line;
}

}  // namespace stretto::detail
