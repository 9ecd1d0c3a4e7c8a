#include "apps/train/divergence.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

namespace stretto::detail::inline apps {
namespace {

/// More than fp16 needs to halve its loss scale from the first value to the least.
constexpr std::int64_t most_bad_steps_in_a_row = 50;
constexpr double greatest_growth_of_loss = 10;

bool is_beyond(double loss, double limit) {
  return !std::isfinite(loss) || (limit > 0 && loss > limit);
}

std::string bad_steps(const Divergence& run, std::int64_t step) {
  if (run.skipped_in_a_row >= run.unsound_in_a_row) {
    return fmt::format("the gradient was not finite in any of steps {} to {}",
                       step - run.skipped_in_a_row + 1, step);
  }
  return fmt::format("the loss was above {:.3g}, or the gradient not finite, in steps {} to {}",
                     run.loss_limit, step - run.unsound_in_a_row + 1, step);
}

}  // namespace

void Divergence::stepped(const StepMetrics& metrics, bool scales_loss, std::int64_t vocabulary) {
  if (loss_limit == 0 && std::isfinite(metrics.loss)) {
    loss_limit =
        greatest_growth_of_loss * std::max(metrics.loss, std::log(static_cast<double>(vocabulary)));
  }
  const bool is_unsound = is_beyond(metrics.loss, loss_limit) || (metrics.skipped && !scales_loss);
  skipped_in_a_row = metrics.skipped ? skipped_in_a_row + 1 : 0;
  unsound_in_a_row = is_unsound ? unsound_in_a_row + 1 : 0;
}

std::optional<std::string> Divergence::midway(std::int64_t step) const {
  if (std::max(skipped_in_a_row, unsound_in_a_row) < most_bad_steps_in_a_row) return std::nullopt;
  return bad_steps(*this, step);
}

// One unsound step may be the fault of its batch.
std::optional<std::string> Divergence::at_end(std::int64_t step, double loss) const {
  if (unsound_in_a_row > 1) return bad_steps(*this, step);
  if (!is_beyond(loss, loss_limit)) return std::nullopt;
  return fmt::format("the weights of step {} give a loss of {:.3g}", step, loss);
}

std::int64_t Divergence::last_good(std::int64_t step) const {
  return std::max<std::int64_t>(step - std::max(skipped_in_a_row, unsound_in_a_row) - 1, 0);
}

}  // namespace stretto::detail::inline apps
