// The interface through which modules inside a model call the engine that has it: units, split
// layers and SyncBatchNorm. AutogradHooks implements it. Nothing here is public.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include <ATen/core/Tensor.h>
#include <boost/pfr/core.hpp>
#include <torch/nn/module.h>

#include "stretto/strategies/shard_spec.hpp"

namespace stretto {
class World;
}

namespace stretto::detail::inline strategies {

using TensorSlots = std::vector<at::Tensor*>;
using TensorFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

/// Adds a gradient to `sum`, or with `overwrites` puts it there. `sum` may be of a wider type.
using GradientWriter = std::function<void(const at::Tensor& sum, bool overwrites)>;

/// What it takes to run a unit's forward again.
struct Replay {
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> buffers;
  std::function<void(const std::vector<at::Tensor>& inputs)> forward;
};

class EngineInterface {
 public:
  virtual ~EngineInterface() = default;

  /// Runs `body` with the unit's parameters whole. `body` is told whether the unit is
  /// recomputed, and returns where its outputs are.
  virtual void call(std::size_t unit, bool is_training,
                    const std::function<TensorSlots(bool recomputes)>& body) = 0;
  /// Makes the unit's parameters whole for the program's own activation checkpointing, which is
  /// about to call it from backward.
  virtual void prepare_second_call(std::size_t unit) = 0;
  /// Runs the second forward of a unit that the engine has told to be recomputed.
  virtual void run_again(std::size_t unit, const std::function<void()>& forward) = 0;
  /// Inside call(): runs `forward` so that backward finds the unit through all that it computes,
  /// and not only through its outputs. With `replay`, nothing but the inputs is kept.
  virtual void run_forward(const std::function<void()>& forward, std::optional<Replay> replay) = 0;
  /// The sum over all ranks of a StatsAllReduce's one-dimensional fp64 tensor, in forward or in
  /// backward. A rank that is out of work adds zeros.
  virtual at::Tensor sum(std::size_t stats_module, const at::Tensor& values) = 0;

  virtual const World& tensor_ranks() const = 0;
  virtual bool splits_sequence() const = 0;
  /// With the sequence split, a column layer shows its input here. Throws if it is a whole one.
  virtual void check_sequence(const at::Tensor& input) = 0;
  /// What the engine's next backward will multiply a loss by.
  virtual double loss_scale() const = 0;
  /// Called in backward. If it returns true, the engine calls `write` on its own gradient buffer,
  /// now or in a pipeline's next bubble, and the caller returns no gradient for the weight.
  virtual bool take_gradient(const at::Tensor& weight, GradientWriter write) = 0;
};

/// A base of the modules that work with an engine. Without one, they work alone.
class Attached {
 public:
  Attached() = default;
  // A copy of a module belongs to no engine.
  Attached(const Attached& /*other*/) {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): it copies nothing.
  Attached& operator=(const Attached& /*other*/) { return *this; }
  virtual ~Attached() = default;

  void attach(std::weak_ptr<EngineInterface> engine, std::size_t number) {
    engine_ = std::move(engine);
    number_ = number;
  }

 protected:
  std::weak_ptr<EngineInterface> engine_;
  /// Its number among the model's units, or among its StatsAllReduce modules.
  std::size_t number_ = 0;
};

/// A module that calls EngineInterface::sum.
class StatsAllReduce : public Attached {
 public:
  /// Called with the result of each sum in forward, also on ranks that are out of work. It is not
  /// called again when a unit is recomputed.
  virtual void on_sum(const at::Tensor& totals) = 0;
};

/// A module whose parameters tensor ranks may divide.
class SplitLayer : public Attached {
 public:
  /// How one of its own parameters is split, if it is.
  virtual std::optional<ShardSpec> shard_spec_of(const std::string& parameter) const = 0;
  /// Makes it split in a style of a plan. False if it has no such style.
  virtual bool take_style(const std::string& /*style*/) { return false; }
  /// Whether the first dimension of its own parameters counts experts, which expert ranks divide.
  virtual bool holds_experts() const { return false; }
};

/// Finds the defined tensors in a value, however it nests them.
template <class T>
void find_tensors(T& value, TensorSlots& slots) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) slots.push_back(&value);
  } else if constexpr (requires { value.has_value() && &*value; }) {
    if (value.has_value()) find_tensors(*value, slots);
  } else if constexpr (requires { sizeof(std::tuple_size<T>); }) {
    std::apply([&](auto&... items) { (find_tensors(items, slots), ...); }, value);
  } else if constexpr (requires { &*std::begin(value); }) {
    for (auto& item : value) find_tensors(item, slots);
  } else if constexpr (std::is_aggregate_v<T>) {
    boost::pfr::for_each_field(value, [&](auto& field) { find_tensors(field, slots); });
  }
}

template <class T>
TensorSlots tensors_in(T& value) {
  TensorSlots slots;
  find_tensors(value, slots);
  return slots;
}

/// Puts `values` in the slots, or empty tensors if there are none, and returns what was there.
std::vector<at::Tensor> swap_tensors(const TensorSlots& slots,
                                     const std::vector<at::Tensor>& values = {});

}  // namespace stretto::detail::inline strategies
