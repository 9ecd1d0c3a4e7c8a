// Trades compute for memory: a forward that keeps its graph and its inputs, but none of the tensors
// that the graph saves. It runs again when backward first needs one of those, with the same random
// numbers and buffers. So whatever it computes has a gradient, whether it is returned or not.
#pragma once

#include "stretto/strategies/unit_host.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {

/// A tensor without its graph. Autograd does not look for changes in place where there are hooks,
/// so get() does.
class SavedTensor {
 public:
  explicit SavedTensor(const at::Tensor& tensor);
  at::Tensor get() const;

 private:
  at::Tensor data_;
  std::int64_t version_;
};

/// Runs `forward`. `watch` may add to what backward does before it gets each tensor.
void run_recomputed(const std::function<void()>& forward, Replay replay, at::Device device,
                    const std::function<UnpackHook(const at::Tensor&, UnpackHook)>& watch);

/// Whether what autograd saves now will be computed again, so that only its shape matters.
bool are_saved_tensors_dropped();

}  // namespace stretto::detail::inline strategies
