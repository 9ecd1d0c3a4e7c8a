// All that an engine needs to go on after a step, as parts of whole, named tensors. Neither the
// names nor the shapes depend on the layout.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "stretto/strategies/engine.hpp"
#include "stretto/strategies/model/slice.hpp"
#include "stretto/strategies/shard_spec.hpp"

namespace stretto::detail::inline strategies {

class ShardedModel;

struct StateTensor {
  std::string name;
  /// Of the whole tensor.
  std::vector<std::int64_t> shape;
  Slice slice;
  /// The slice's elements, in one dimension.
  at::Tensor values;
  /// The part of `values` that this rank saves, if any. Between them, ranks save each element once.
  std::optional<Range> saved;
  /// If set, `values` is a copy, and this puts a loaded one in place.
  std::function<void(const at::Tensor& whole)> assign;
  /// A checkpoint need not have it.
  bool is_optional = false;

  /// For a small tensor that this rank has whole.
  static StateTensor copy_of(std::string name, const at::Tensor& whole, bool is_saved_here,
                             std::function<void(const at::Tensor&)> assign);
};

/// For the thread that drives the engine, between steps.
class EngineState {
 public:
  explicit EngineState(Engine& engine);

  const World& world() const;
  /// The CPU if the engine offloads, or else the rank's device.
  at::Device optimizer_device() const;
  /// As OptimizerStep::take_result.
  std::optional<StepResult> take_result() const;
  bool scales_loss() const;
  /// Throws UsageError if the optimizer's state is of a kind that cannot be saved.
  std::vector<StateTensor> tensors() const;
  /// The parameters and buffers alone, under the model's own names.
  std::vector<StateTensor> weights() const;
  /// When this rank reduces what, if the engine has learnt that from its steps. A job that goes on
  /// with it sums in the same order. Unlike the tensors, it is of no use on another layout.
  std::optional<StateTensor> reduction_timings(const std::string& name) const;
  /// Before tensors() for a load: tells the optimizer of a tensor that the checkpoint has.
  void expect(const std::string& name, at::ScalarType type, at::IntArrayRef shape) const;
  /// This rank's share of each parameter, by name. Between them, the ranks have each element once.
  std::map<std::string, at::Tensor> own_shares() const;
  /// Keeps all values as they are until `read` is ready, by making the next update wait.
  void hold_until(Future<> read) const;
  /// Every rank calls it. `fill` may write to the tensors.
  void load(const std::function<void()>& fill) const;

 private:
  ShardedModel* model_;
};

}  // namespace stretto::detail::inline strategies
