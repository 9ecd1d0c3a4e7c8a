// The optimizer, on this rank's pieces of the master weights. A parameter that no rank used keeps
// its value, its state and its count of steps, as it would in one process.
#pragma once

#include <memory>
#include <vector>

#include "stretto/strategies/supplied_state.hpp"
#include "stretto/strategies/weights.hpp"

namespace stretto::detail {

class Updater {
 public:
  Updater(const Context& context, const Weights& weights, Optimizer optimizer);

  /// Applies `gradient / divisor`, which it may overwrite, to the flat's parameters in `used`.
  void update(Index flat, const at::Tensor& gradient, double divisor, const std::vector<bool>& used,
              double lr);

  /// The optimizer's own tensors for this rank's piece, under PyTorch's names.
  NamedTensors state_of(Index parameter);
  std::int64_t steps_of(Index parameter) const { return steps_[parameter]; }
  void set_steps(Index parameter, std::int64_t steps);

 private:
  /// Pieces that one call of a kernel can update.
  struct Batch {
    Index group = 0;
    std::int64_t step = 0;
    double lr = 0;
    double divisor = 1;
    std::vector<at::Tensor> values, gradients;
    std::array<std::vector<at::Tensor>, 2> moments;
  };

  double weight_decay(Index group) const;
  template <class AnyAdam>
  void apply(const AnyAdam& settings, const Batch& batch);
  void apply(const Sgd& settings, const Batch& batch);
  void apply(const TorchOptimizer& settings, const Batch& batch);

  const Context& context_;
  const Optimizer optimizer_;
  // By parameter. Pieces are views of one tensor per flat, and undefined where empty.
  std::vector<std::int64_t> steps_;
  std::vector<at::Tensor> pieces_;
  std::vector<std::vector<at::Tensor>> moments_;
  // By group, for a TorchOptimizer.
  std::vector<std::unique_ptr<torch::optim::Optimizer>> supplied_;
};

/// Throws UsageError for settings that no optimizer can use.
void validate(const Optimizer& optimizer, const EngineOptions& options);

}  // namespace stretto::detail
