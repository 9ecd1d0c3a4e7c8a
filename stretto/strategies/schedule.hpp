// How the learning rate changes from step to step. It includes no LibTorch.
#pragma once

#include <cstdint>
#include <functional>

namespace stretto {

/// The learning rate of a step, counted from 1, given the optimizer's `lr`.
using LrSchedule = std::function<double(std::int64_t step, double lr)>;

enum class Decay { constant, linear, cosine };

/// A linear warm-up to the optimizer's rate, then a decay that reaches `min_lr` at step `steps`.
struct WarmupDecay {
  std::int64_t warmup = 0;
  std::int64_t steps = 0;
  Decay decay = Decay::cosine;
  double min_lr = 0;

  double operator()(std::int64_t step, double lr) const;
};

}  // namespace stretto
