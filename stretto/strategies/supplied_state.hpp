// The state that LibTorch's own optimizers keep for a parameter, which has no common interface.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include <torch/optim/optimizer.h>

namespace stretto::detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Makes the state if the optimizer has not yet, and sets its count of steps. Throws UsageError
/// for an optimizer of another class.
NamedTensors supplied_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                            std::int64_t steps);

}  // namespace stretto::detail
