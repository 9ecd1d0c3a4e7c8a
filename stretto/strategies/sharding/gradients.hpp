// Where a step's gradients are accumulated and reduced, in the master type. Autograd's results go
// straight into a buffer that is laid out like their flat parameter. The engine keeps that buffer,
// or with sharded gradients borrows it from the sharding actor. reduce() hands it to that actor,
// which makes the reduce-scatter and the all-reduce (sharding_actor.cpp).
//
// A flat may be reduced any number of times in a step. For each range, only the first replica adds
// the sum so far to the next reduction, so that it counts exactly once.
#pragma once

#include <optional>
#include <vector>

#include "stretto/strategies/engine_interface.hpp"
#include "stretto/strategies/sharding/engine_context.hpp"
#include "stretto/strategies/sharding/settled_gradients.hpp"

namespace stretto::detail::inline strategies {

class Gradients {
 public:
  explicit Gradients(const EngineContext& context);

  std::array<ShardingPlan::PoolSize, 2> pool_sizes() const;

  void add(Index index, const at::Tensor& gradient);
  void add(Index index, const GradientWriter& write);
  /// Adds NaN to the first trainable parameter's gradient, as a backward pass might.
  void inject_nan();
  /// Starts summing the flat over all ranks. A rank that has added nothing adds zeros.
  void reduce(Index index);

  /// Whether this rank has added to the parameter in this step.
  bool is_used(Index parameter) const { return used_[parameter]; }
  /// Whether this rank has added to the flat since its last reduction.
  bool is_unreduced(Index flat) const { return flats_[flat].is_open; }
  /// Waits for this rank's range of the sum, which lies where the optimizer works. Undefined if the
  /// step has not reduced the flat.
  at::Tensor sum(Index flat);

  /// Drops the sums, but not what has been settled.
  void clear();
  SettledGradients& settled() { return settled_; }

 private:
  struct State {
    /// The whole gradient, which this rank adds to. If borrowed, it is defined only while open.
    at::Tensor whole;
    Buffer borrowed;
    /// This rank's range of the reduced gradient.
    at::Tensor sum;
    /// `whole` holds gradients that have not been reduced yet.
    bool is_open = false;
    /// The sum is on its way to the host.
    bool is_in_transit = false;
    std::optional<Future<Buffer>> reduction;
  };

  void open(Index index);
  /// Orders the caller's stream after the flat's last reduction, if the step has made one.
  bool await_reduction(Index flat);
  void zero_unwritten(Index index);

  const EngineContext& context_;
  std::vector<State> flats_;
  std::vector<bool> used_;
  // By parameter, while its flat is open. The first gradient is copied in and not added, which
  // spares zeroing the buffer.
  std::vector<bool> written_;
  SettledGradients settled_;
  bool is_clear_ = true;
};

}  // namespace stretto::detail::inline strategies
