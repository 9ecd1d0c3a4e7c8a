// How an engine updates its shards. Fields and defaults are those of PyTorch's optimizers.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include <torch/optim/optimizer.h>

#include "stretto/strategies/optimizer_settings.hpp"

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

/// Muon for matrices, and AdamW for all other parameters. It is PyTorch's with
/// `adjust_lr_fn="match_rms_adamw"`, so that one rate serves both, but it orthogonalises in bf16
/// only if the model computes in 16 bits.
struct Muon {
  double lr = 1e-3;
  double momentum = 0.95;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.1;
  /// Which parameters of two dimensions it takes: by default, all. Embeddings and the output layer
  /// usually train better with AdamW.
  std::function<bool(const ParameterInfo&)> matches;
};

/// Any torch::optim::Optimizer. One that does not treat each element on its own, as a trial on
/// small tensors shows, is given whole parameters on every rank.
struct TorchOptimizer {
  /// Takes the place of the rates that `make` gives its optimizers. Without it, those are used.
  std::optional<double> lr;
  double weight_decay = 0;
  /// Called once per parameter group, with this rank's one-dimensional pieces of it, or with
  /// an empty one if it has none. For a class of your own, the trial calls it several times first.
  std::function<std::unique_ptr<torch::optim::Optimizer>(std::vector<at::Tensor> pieces,
                                                         double weight_decay)>
      make;
};

using Optimizer = std::variant<AdamW, Adam, Sgd, TorchOptimizer, Muon>;

}  // namespace stretto
