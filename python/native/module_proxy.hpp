// A Python module as the engine sees it: a LibTorch module with the same names and the very same
// tensors, whose forward is Python's.
#pragma once

#include <map>
#include <optional>

#include "stretto/strategies/blueprint.hpp"
#include "stretto/strategies/sync_batch_norm.hpp"
#include "stretto/strategies/unit.hpp"

namespace stretto::python {

class ModuleProxy : public Block, public detail::SplitLayer {
 public:
  void add_parameter(const std::string& name, const at::Tensor& parameter);
  void add_buffer(const std::string& name, const at::Tensor& buffer);
  void add_child(const std::string& name, std::shared_ptr<ModuleProxy> child);
  void split(const std::string& parameter, std::int64_t dimension, std::int64_t parts) {
    specs_[parameter] = {dimension, parts};
  }
  void hold_experts() { holds_experts_ = true; }

  /// Only a pipeline's blocks are called by the engine.
  void set_forward(detail::TensorFunction forward) { forward_ = std::move(forward); }
  Tensors forward(const Tensors& inputs) override { return forward_(inputs); }

 private:
  std::optional<detail::ShardSpec> shard_spec_of(const std::string& parameter) const override;
  bool holds_experts() const override { return holds_experts_; }

  std::map<std::string, detail::ShardSpec> specs_;
  bool holds_experts_ = false;
  detail::TensorFunction forward_;
};

class UnitProxy final : public ModuleProxy, public detail::UnitBase {
 public:
  /// `body` returns the tensors among its results. The caller must use those that this returns.
  Tensors call(bool is_training, const std::function<Tensors(bool recomputes)>& body);
  void run_again(const std::function<void()>& forward);
  void prepare_second_call();
};

/// The proxy of a torch.nn.SyncBatchNorm.
class NormProxy final : public ModuleProxy {
 public:
  /// Call it once the tensors have been added.
  void configure(std::int64_t features, double eps, std::optional<double> momentum);
  /// Normalises as in training mode.
  at::Tensor normalise(const at::Tensor& input, std::optional<double> momentum);

 private:
  std::shared_ptr<SyncBatchNormImpl> norm_;
};

}  // namespace stretto::python
