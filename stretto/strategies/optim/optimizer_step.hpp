// The optimizer step. One all-reduce gives every rank the same gradient norm, count and set of used
// parameters. So all clip alike, and all skip a step or none does. With pipeline or tensor ranks it
// takes a second all-reduce.
//
// That part is settle(), which a program that reads or changes its gradients has done earlier.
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

  /// What has been settled since the last step.
  struct Round {
    bool has_gradient = false;
    bool has_worked = false;
    bool is_plain = false;
    double loss_sum = 0;
    double count = 0;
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
  const Round& round() const { return round_; }
  /// For an engine that is laid out again within a step.
  void go_on_with(const Round& round);
  Updater& updater() { return *updater_; }
  /// Call it only before the first step.
  void replace_updater(std::unique_ptr<Updater> updater) { updater_ = std::move(updater); }

  void count_loss(const at::Tensor& loss_sum, std::int64_t count);
  /// Notes that a backward pass which this engine did not start has added to the gradient.
  void count_plain_pass() {
    tally_.has_plain_pass = true;
    ++microbatches_;
  }
  /// Notes that such a pass was started by another engine, which has scaled the loss for itself.
  void count_foreign_pass() { tally_.has_foreign_pass = true; }
  /// Notes a backward pass of a pipeline stage before the last, which has no loss to count.
  void count_stage_pass() {
    tally_.has_stage_pass = true;
    ++microbatches_;
  }
  bool has_worked_in_step() const { return has_worked() || round_.has_worked; }
  /// Since the gradient was last settled.
  bool has_worked() const {
    return tally_.loss_sum.defined() || tally_.has_plain_pass || tally_.has_stage_pass;
  }

  /// Every rank calls these two at the same point, and step() once its call log has been verified.
  /// Returns whether any rank had run a pass.
  bool settle();
  /// settle() for a program that is about to use its gradients, perhaps on one rank alone.
  bool hand_out_gradients();
  /// With no new gradient since the last step, it is that step's update by a further optimizer.
  StepResult step(double lr, std::size_t optimizer);
  /// Replaces this rank's piece of a settled gradient.
  void set_gradient(Index parameter, at::Tensor piece);
  void reset_gradient(Index parameter, bool keeps_zeros);
  void discard();

 private:
  /// What this rank has done since the gradient was last settled.
  struct Tally {
    at::Tensor loss_sum;
    std::int64_t count = 0;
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
    /// Those that have worked since the step began.
    double working_ranks = 0;
    std::vector<bool> used;
    std::vector<Index> unreduced;
  };

  at::Tensor squared_norm();
  double settled_squared_norm();
  /// Sums `own` over all ranks, with the squared norm and the loss in its first two places.
  at::Tensor all_reduce_with_norm(const at::Tensor& own);
  Totals all_reduce_totals();
  void all_reduce_across_model(Totals& totals);
  void check_passes(const Totals& totals);
  /// Only a user's strategy hears of a skipped step.
  void update(const StepResult& result, std::size_t optimizer);
  bool is_last_optimizer(std::size_t optimizer);
  /// Returns how much of the step this rank has spent waiting.
  Duration time_step();
  void adapt_loss_scale(bool was_finite);

  const EngineContext& context_;
  Weights& weights_;
  Gradients& gradients_;
  ReplicatedParameters& replicated_;
  std::unique_ptr<Updater> updater_;
  Tally tally_;
  Round round_;
  /// Since the last step.
  std::int64_t microbatches_ = 0;
  /// Until the gradient is discarded.
  std::optional<StepResult> last_step_;
  /// The steps whose weights a strategy has yet to see. 0 stands for those before the first.
  std::vector<std::int64_t> unshown_;
  Counters counters_;
  std::optional<StepResult> result_;
  Duration waited_at_last_step_;
  TimePoint end_of_last_step_ = context_.now();
  WorkTimer work_time_;
};

}  // namespace stretto::detail::inline strategies
