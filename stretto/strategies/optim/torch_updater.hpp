// Updates with LibTorch's fused kernels, or with one of its optimizers that the program supplies.
// If that one is not element-wise, every rank steps all its parameters whole, and keeps its pieces.
#pragma once

#include <memory>
#include <vector>

#include "stretto/strategies/optim/owners.hpp"
#include "stretto/strategies/optim/trial.hpp"
#include "stretto/strategies/optim/updater.hpp"
#include "stretto/strategies/sharding/weights.hpp"

namespace stretto::detail::inline strategies {

class TorchUpdater final : public Updater {
 public:
  TorchUpdater(const EngineContext& context, const Weights& weights, Optimizer optimizer);

  void update(const Update& update) override;
  std::optional<double> own_lr() const override;
  bool makes_state_late() const override { return !supplied_.empty(); }
  NamedTensors state_of(Index parameter) override;
  std::int64_t steps_of(Index parameter) const override { return steps_[parameter]; }
  void set_steps(Index parameter, std::int64_t steps) override;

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

  void supply(const TorchOptimizer& settings, const std::vector<at::Tensor>& parameters);
  void update_flat(Index flat, const Update& update);
  void update_wholes(const Update& update);
  void update_matrices(const Muon& settings, const Update& update);
  double weight_decay(Index group) const;
  double lr_scale(Index group) const;
  template <class AnyAdam>
  void apply(const AnyAdam& settings, const Batch& batch);
  void apply(const Sgd& settings, const Batch& batch);
  void apply(const TorchOptimizer& settings, const Batch& batch);

  const EngineContext& context_;
  const Weights& weights_;
  const Optimizer optimizer_;
  TrialResult trial_;
  std::optional<Owners> owners_;
  // By parameter. Pieces are views of one tensor per flat, and undefined where empty.
  std::vector<bool> is_muons_;
  std::vector<std::int64_t> steps_;
  std::vector<at::Tensor> pieces_;
  std::vector<at::Tensor> wholes_;
  std::vector<std::vector<at::Tensor>> moments_;
  // By group, for a TorchOptimizer.
  std::vector<std::unique_ptr<torch::optim::Optimizer>> supplied_;
};

/// Throws UsageError for settings that no optimizer can use.
void validate(const Optimizer& optimizer, const EngineOptions& options);

}  // namespace stretto::detail::inline strategies
