#include "stretto/training/checkpoints/loss_trend.hpp"

#include <algorithm>
#include <cmath>

namespace stretto::detail::inline training {
namespace {

constexpr double weight_of_a_step = 0.1;

// The mean must come down too, so that one dip does not end a rise. A value is capped at ten times
// the limit's distance from the minimum, or one spike would keep it up for hundreds of steps.
bool has_risen(double value, double limit, double& mean, double& least) {
  if (std::isnan(least)) {
    if (std::isfinite(value)) mean = least = value;
    return false;
  }
  if (std::isfinite(value)) {
    mean += weight_of_a_step * (std::min(value, least + (10 * (limit - least))) - mean);
    least = std::min(least, mean);
  }
  return value > limit || mean > limit;
}

}  // namespace

std::array<double, 5> LossTrend::initial() { return {NAN, NAN, NAN, NAN, 0}; }

void LossTrend::stepped(std::int64_t step, double loss, double grad_norm, bool is_sound) {
  auto& [mean_loss, least_loss, mean_norm, least_norm, stable_step] = numbers;
  // A loss may be near 0, or below it. A norm of 0 gives no scale, and fp16 overflows at times.
  const double loss_limit = least_loss + std::max(2 * std::abs(least_loss), 1.);
  const double norm = grad_norm > 0 && std::isfinite(grad_norm) ? grad_norm : NAN;
  const bool has_loss_risen = has_risen(loss, loss_limit, mean_loss, least_loss);
  const bool has_norm_risen = has_risen(norm, 1000 * least_norm, mean_norm, least_norm);
  if (is_sound && !has_loss_risen && !has_norm_risen) stable_step = static_cast<double>(step);
}

}  // namespace stretto::detail::inline training
