// Makes the weights and gradients of a C++ model behave as whole tensors. Every operator that gets
// one comes here first. If the values lie in pieces, they are fetched for as long as it runs, and
// what it writes is stored on all ranks. python/stretto/_shards.py does the same for Python.
//
// A weight is read by one rank alone, from its peers' loops. All else begins with a join (see
// ordering/uneven_join.hpp), so that ranks which are at their step, or out of work, take part too.
#pragma once

#include <map>

#include "stretto/strategies/autograd/autograd_hooks.hpp"

namespace stretto::detail::inline strategies {

namespace watched_ops {

struct Settle {};

struct GatherGradient {
  Index parameter = 0;
};

struct ClearGradients {
  std::vector<Index> parameters;
};

struct Store {
  Index parameter = 0;
  bool is_gradient = false;
  /// Whether the values have the type of the master weights, and not the compute type.
  bool is_exact = false;
  std::uint64_t checksum = 0;
  /// The data rank that sends the values, unless every rank has them.
  std::optional<int> source;
};

using Any = std::variant<Settle, GatherGradient, ClearGradients, Store>;

}  // namespace watched_ops

class WatchedTensors final : public Face {
 public:
  WatchedTensors(ShardedModel& model, const AutogradHooks& hooks);
  ~WatchedTensors() override;

  void follow(const std::string& payload) override;
  void catch_up() override;
  void after_units() override;
  void show_gradients() override;
  void hide_gradients() override;

 private:
  Interception use_weights(Index flat, const std::vector<TensorUse>& uses);
  Interception use_gradient(Index index, const std::vector<TensorUse>& uses);
  void take_replaced_weights();
  void take_replaced_gradients();
  void watch(Index index, const at::Tensor& handle);
  void expect_current(Index index, const at::Tensor& view) const;
  void show_gradient(Index index);
  void retire_gradient(Index index);
  void expect_whole_model(const std::string& subject) const;

  Turn join(const std::string& what, Urgency urgency, const watched_ops::Any& op, bool settles);
  void log(const watched_ops::Any& op, std::string words);
  void write(Index index, bool is_gradient, const at::Tensor& whole);
  /// A rank that follows has no `whole`.
  void store(const watched_ops::Store& op, at::Tensor whole);
  at::Tensor gather_gradient(Index index);

  ShardedModel& model_;
  const AutogradHooks& hooks_;
  const EngineContext& context_;
  const ParameterTable& table_;
  /// What a running unit has written. It is stored once the outermost one has returned.
  std::map<Index, at::Tensor> unstored_;
  /// By parameter: how often set_data() has replaced it. Its handles are marked with that.
  std::vector<std::uint64_t> replacements_;
  bool has_replaced_ = false;
  // By parameter: the tensor without memory that stands for its gradient, and whether its `grad`
  // should be that now.
  std::vector<at::Tensor> gradients_;
  std::vector<bool> is_shown_;
  bool shows_all_ = false;
};

}  // namespace stretto::detail::inline strategies
