// Learning-rate schedules and parameter groups. It includes no LibTorch, so that the command can
// name them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace stretto {

/// The learning rate of a step, counted from 1, given the optimizer's `lr`.
using LrSchedule = std::function<double(std::int64_t step, double lr)>;

enum class Decay { constant, linear, cosine };

/// A linear warm-up to the optimizer's `lr`, then a decay that reaches `min_lr` at step `steps`.
struct WarmupDecay {
  std::int64_t warmup = 0;
  std::int64_t steps = 0;
  Decay decay = Decay::cosine;
  double min_lr = 0;

  double operator()(std::int64_t step, double lr) const;
};

/// A parameter as the model declared it, however it is sharded.
struct ParameterInfo {
  std::string name;
  std::vector<std::int64_t> shape;
};

/// Other settings for some parameters. A parameter joins the first group that matches it. A group
/// that gets no parameter is an error.
struct ParameterGroup {
  std::function<bool(const ParameterInfo&)> matches;
  /// Multiplies the learning rate of every step.
  double lr_scale = 1;
  std::optional<double> weight_decay;
};

}  // namespace stretto
