// The matrix product of linear layers, with a backward in two halves: the input's gradient, which
// other ranks and stages wait for, and the weights', which nobody does until the step.
#pragma once

#include <memory>
#include <vector>

#include "stretto/strategies/unit_host.hpp"

namespace stretto::detail {

struct Factor {
  at::Tensor weight;
  /// May be undefined.
  at::Tensor bias;
  bool is_transposed = false;
};

/// One output for each factor. With `spreads`, the input is made whole first, and its gradient is
/// summed over the tensor ranks while the weights' are computed. `host` may be null.
std::vector<at::Tensor> multiply(const std::shared_ptr<UnitHost>& host, const at::Tensor& input,
                                 const std::vector<Factor>& factors, bool spreads);

}  // namespace stretto::detail
