// Tries a TorchOptimizer on small tensors, to learn what its interface does not say.
#pragma once

#include "stretto/strategies/optimizers.hpp"

namespace stretto::detail::inline strategies {

struct TrialResult {
  /// It gives the same numbers on flat pieces that are stepped apart as on whole tensors.
  bool is_elementwise = true;
  /// A new one goes on as the old one would have.
  bool is_stateless = false;
  /// All that `make` has made, since the program may have kept pointers to them.
  std::vector<std::unique_ptr<torch::optim::Optimizer>> made;
};

/// LibTorch's own element-wise optimizers need no trial.
bool is_known(const torch::optim::Optimizer& optimizer);
TrialResult try_out(const TorchOptimizer& optimizer, const at::TensorOptions& options);

}  // namespace stretto::detail::inline strategies
