// Activation checkpointing: a forward that keeps its graph and its inputs, but none of the tensors
// that the graph saves. It runs again when backward first needs one of those, with the same random
// numbers and buffers. So whatever it computes has a gradient, whether it is returned or not.
#pragma once

#include "stretto/strategies/engine_interface.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {

/// A saved tensor without its graph. Where there are hooks, autograd does not check for in-place
/// changes, so get() does.
class SavedTensor {
 public:
  explicit SavedTensor(const at::Tensor& tensor);
  at::Tensor get() const;

 private:
  at::Tensor data_;
  std::int64_t version_;
};

/// Runs `forward` for the first time. `watch` may wrap the function that gives each saved tensor
/// back to backward.
void run_recomputed(const std::function<void()>& forward, Replay replay, at::Device device,
                    const std::function<UnpackHook(const at::Tensor&, UnpackHook)>& watch);

/// Whether what autograd saves now will be computed again, so that only its shape matters.
bool are_saved_tensors_dropped();

}  // namespace stretto::detail::inline strategies
