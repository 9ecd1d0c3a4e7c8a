#include "stretto/strategies/optimizers.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "stretto/runtime/error.hpp"

namespace stretto {

double WarmupDecay::operator()(std::int64_t step, double lr) const {
  if (step <= warmup) return lr * static_cast<double>(step) / static_cast<double>(warmup);
  double left = 1;
  if (decay != Decay::constant) {
    if (steps <= 0) throw UsageError("WarmupDecay needs `steps`: the step at which its decay ends");
    const double done =
        step >= steps ? 1
                      : static_cast<double>(step - warmup) / static_cast<double>(steps - warmup);
    left = decay == Decay::linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  }
  return min_lr + (lr - min_lr) * left;
}

}  // namespace stretto
