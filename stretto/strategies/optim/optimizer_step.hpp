// The optimizer step. One all-reduce gives every rank the same gradient norm, count and set of used
// parameters. So all clip alike, and all skip a step or none does. With pipeline or tensor ranks it
// takes a second all-reduce.
#pragma once

#include "stretto/strategies/engine.hpp"
#include "stretto/strategies/optim/updater.hpp"
#include "stretto/strategies/sharding/gradients.hpp"
#include "stretto/strategies/sharding/replicated_parameters.hpp"
#include "stretto/strategies/sharding/weights.hpp"

namespace stretto::detail::inline strategies {

class OptimizerStep {
 public:
  /// What it carries from step to step.
  struct Counters {
    std::int64_t steps = 0;
    /// The loss scaler's state, which only fp16 uses.
    std::int64_t finite_steps = 0;
    double loss_scale = 1;
    /// From Engine::set_lr.
    std::optional<double> lr;
  };

  OptimizerStep(const EngineContext& context, Weights& weights, Gradients& gradients,
                ReplicatedParameters& replicated, Optimizer optimizer, std::uint64_t engine);

  /// The number of the step in progress.
  std::int64_t number() const { return counters_.steps + 1; }
  double loss_scale() const {
    return context_.options.precision == Precision::fp16 ? counters_.loss_scale : 1;
  }
  /// Returns the result of the last step that had any items, and forgets it.
  std::optional<StepResult> take_result() { return std::exchange(result_, std::nullopt); }
  Counters& counters() { return counters_; }
  Updater& updater() { return *updater_; }
  /// Call it only before the first step.
  void replace_updater(std::unique_ptr<Updater> updater) { updater_ = std::move(updater); }

  void count_loss(const at::Tensor& loss_sum, std::int64_t count);
  /// Notes that a backward pass which this engine did not start has added to the gradient.
  void count_plain_pass() {
    tally_.has_plain_pass = true;
    ++tally_.microbatches;
  }
  /// Notes that such a pass was started by another engine, which has scaled the loss for itself.
  void count_foreign_pass() { tally_.has_foreign_pass = true; }
  /// Notes a backward pass of a pipeline stage before the last, which has no loss to count.
  void count_stage_pass() {
    tally_.has_stage_pass = true;
    ++tally_.microbatches;
  }
  bool has_worked() const {
    return tally_.loss_sum.defined() || tally_.has_plain_pass || tally_.has_stage_pass;
  }

  /// Every rank calls it at the same point, once its call log has been verified.
  StepResult step(double lr);
  void discard();

 private:
  /// What this rank has done since the last step.
  struct Tally {
    at::Tensor loss_sum;
    std::int64_t count = 0;
    std::int64_t microbatches = 0;
    bool has_plain_pass = false;
    bool has_foreign_pass = false;
    bool has_stage_pass = false;
  };
  /// The sums of the ranks' tallies.
  struct Totals {
    double squared_norm = 0;
    double loss_sum = 0;
    double count = 0;
    double counting_ranks = 0;
    double plain_ranks = 0;
    double foreign_ranks = 0;
    std::vector<bool> used;
    std::vector<Index> unreduced;
  };

  at::Tensor squared_norm();
  /// Sums `own` over all ranks, with the squared norm and the loss in its first two places.
  at::Tensor all_reduce_with_norm(const at::Tensor& own);
  Totals all_reduce_totals();
  void all_reduce_across_model(Totals& totals);
  void check_passes(const Totals& totals);
  void update(const Totals& totals, double divisor, double lr);
  /// Returns how much of the step this rank has spent waiting.
  Duration time_step();
  void adapt_loss_scale(bool was_finite);

  const EngineContext& context_;
  Weights& weights_;
  Gradients& gradients_;
  ReplicatedParameters& replicated_;
  std::unique_ptr<Updater> updater_;
  Tally tally_;
  Counters counters_;
  std::optional<StepResult> result_;
  Duration waited_at_last_step_;
  TimePoint end_of_last_step_ = std::chrono::steady_clock::now();
  WorkTimer work_time_;
};

}  // namespace stretto::detail::inline strategies
