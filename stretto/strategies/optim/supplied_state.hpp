// The state that LibTorch's own optimizers keep for a parameter, which has no common interface.
#pragma once

#include <torch/optim/optimizer.h>

#include "stretto/strategies/optim/updater.hpp"

namespace stretto::detail::inline strategies {

/// Makes the state if the optimizer has not yet, and sets its count of steps. Throws UsageError
/// for an optimizer of another class.
NamedTensors supplied_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                            std::int64_t steps);

}  // namespace stretto::detail::inline strategies
