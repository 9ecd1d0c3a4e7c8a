// How an engine updates its shards. Fields and defaults are those of PyTorch's optimizers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <torch/optim/optimizer.h>

namespace stretto {

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

/// Its weight decay is added to the gradient.
struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// Any torch::optim::Optimizer that treats each element on its own, as RMSprop and Adagrad do.
struct TorchOptimizer {
  double lr = 1e-3;
  double weight_decay = 0;
  /// Called once per parameter group, with this rank's one-dimensional pieces of it. The engine
  /// sets the rate before each step.
  std::function<std::unique_ptr<torch::optim::Optimizer>(std::vector<at::Tensor> pieces,
                                                         double weight_decay)>
      make;
};

using Optimizer = std::variant<AdamW, Adam, Sgd, TorchOptimizer>;

/// A parameter as the model declared it, however it is sharded.
struct ParameterInfo {
  std::string name;
  std::vector<std::int64_t> shape;
};

/// Other settings for some parameters. A parameter joins the first group that matches it. A group
/// that gets no parameter is an error.
struct ParameterGroup {
  std::function<bool(const ParameterInfo&)> matches;
  /// Multiplies the rate of every step.
  double lr_scale = 1;
  std::optional<double> weight_decay;
};

/// The learning rate of a step, counted from 1, given the optimizer's `lr`.
using Schedule = std::function<double(std::int64_t step, double lr)>;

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
