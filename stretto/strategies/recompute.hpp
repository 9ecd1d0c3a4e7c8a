// Trades compute for memory: a function that keeps only its inputs, and runs again in backward.
// The second run draws the same random numbers and finds the same buffers, and leaves no trace.
#pragma once

#include "stretto/strategies/unit_host.hpp"

namespace stretto::detail {

/// `anchor` is a leaf that requires a gradient if the function's parameters do, so that backward
/// comes here even when no input does.
std::vector<at::Tensor> run_recomputed(TensorFunction body, std::vector<at::Tensor> inputs,
                                       const at::Tensor& anchor, std::vector<at::Tensor> buffers);

}  // namespace stretto::detail
