// The matrix product of linear layers, with a backward in two halves: the input's gradient, which
// other ranks and stages wait for, and the weights', which nobody does until the step.
#pragma once

#include <memory>
#include <vector>

#include "stretto/strategies/engine_interface.hpp"

namespace stretto::detail::inline strategies {

struct Factor {
  at::Tensor weight;
  /// May be undefined.
  at::Tensor bias;
  bool is_transposed = false;

  at::Tensor outputs_by_inputs() const { return is_transposed ? weight.t() : weight; }
};

/// The tensor as a matrix, with all dimensions but the last merged into one.
at::Tensor as_rows(const at::Tensor& x);

/// Multiplies each row by the matrix, and adds the bias if there is one.
at::Tensor product_of(const at::Tensor& rows, const at::Tensor& matrix,
                      const at::Tensor& bias = {});

/// Adds the matrix product to `sum`, which may be of a wider type, or with `overwrites` puts it
/// there.
void add_product(at::Tensor sum, const at::Tensor& left, const at::Tensor& right, bool overwrites);

/// Returns one output for each factor. With `gathers_input`, the input is made whole first, and its
/// gradient is summed over the tensor ranks while the weights' are computed. `engine` may be null.
std::vector<at::Tensor> multiply(const std::shared_ptr<EngineInterface>& engine,
                                 const at::Tensor& input, const std::vector<Factor>& factors,
                                 bool gathers_input);

}  // namespace stretto::detail::inline strategies
