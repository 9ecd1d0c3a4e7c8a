// How an engine's ranks exchange gradients and weights, as an actor that you can write. Spawn one
// on each rank, under the same name, and give it as EngineOptions::strategy. What it does not
// override is done as in the built-in modes.
//
// The engine asks for one exchange at a time, in the same order on every data rank, and computes
// meanwhile. So a method may co_await collectives. Its tensors are lent until it has returned.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "stretto/runtime/actor.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto {

/// Where a parameter lies in a flat one.
struct FlatMember {
  std::string name;
  std::int64_t offset = 0;
  std::vector<std::int64_t> shape;
};

/// One flat parameter: those of a unit, end to end and padded with zeros. The ranks of a shard
/// group each own an equal range of it.
struct FlatExchange {
  /// From 1.
  std::int64_t step = 0;
  /// The same in every step.
  std::string name;
  std::vector<FlatMember> parameters;
  /// All of it, and the range that this rank owns, which begins at `offset`. Under ddp that is all.
  at::Tensor whole;
  at::Tensor shard;
  std::int64_t offset = 0;
  World ranks;
  /// Does what the built-in modes do, with the tensors as they are then.
  std::function<Future<>()> built_in;
};

/// `whole` has what this rank's backward passes have added since the last exchange. `shard` starts
/// as zeros, and must become its range of the sum over `ranks`, which are all data ranks. Ranks
/// that own the same range must end with the same values.
struct GradientExchange : FlatExchange {
  static constexpr bool local_only = true;
  using Reply = void;
};

/// `whole` must become the `shard`s of `ranks`, which are the shard group. `shard` may lie in it.
struct WeightGather : FlatExchange {
  static constexpr bool local_only = true;
  using Reply = void;
};

/// The optimizers have taken a step, or skipped it. Step 0 has the weights before the first.
struct WeightUpdate {
  static constexpr bool local_only = true;
  using Reply = void;

  std::int64_t step = 0;
  /// This rank's piece of each trainable parameter's master weights, flattened, to change in place.
  std::map<std::string, at::Tensor> weights;
};

using StrategyMessages = Messages<GradientExchange, WeightGather, WeightUpdate>;

class Strategy : public Actor {
 public:
  using Accepts = StrategyMessages;

  Future<> handle(GradientExchange exchange) { return reduce_gradient(std::move(exchange)); }
  Future<> handle(WeightGather gather) { return gather_weights(std::move(gather)); }
  Future<> handle(WeightUpdate update) { return after_update(std::move(update)); }

 protected:
  // NOLINTBEGIN(performance-unnecessary-value-param): an override is a coroutine, which keeps them.
  virtual Future<> reduce_gradient(GradientExchange exchange) { return exchange.built_in(); }
  virtual Future<> gather_weights(WeightGather gather) { return gather.built_in(); }
  virtual Future<> after_update(WeightUpdate /*update*/) { return {}; }
  // NOLINTEND(performance-unnecessary-value-param)
};

}  // namespace stretto
