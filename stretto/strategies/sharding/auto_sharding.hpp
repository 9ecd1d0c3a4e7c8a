// Sharding::automatic. It measures the first step, and then gives each unit the residency that
// residency.hpp chooses. It goes on measuring, and chooses again if a step outgrows the choice.
//
// The data and tensor ranks of a stage agree on the largest of their measurements, so they choose
// alike. With a budget, the first step is the leanest. Without one, it takes what is plainly there.
#pragma once

#include "stretto/strategies/sharding/gradients.hpp"
#include "stretto/strategies/sharding/residency.hpp"
#include "stretto/strategies/sharding/weights.hpp"

namespace stretto::detail::inline strategies {

class AutoSharding {
 public:
  /// Every rank calls it. `units_communicate` says that a unit's forward makes collective calls,
  /// which all ranks must then run again or none.
  AutoSharding(const EngineContext& context, Weights& weights, Gradients& gradients,
               bool units_communicate);

  /// Runs and measures a forward of an innermost unit that builds a graph. `forward` is told
  /// whether it should be recomputed.
  void run(Index unit, const std::function<void(bool recomputes)>& forward);
  /// Runs and measures its second run, in backward.
  void run_again(Index unit, const std::function<void()>& forward);
  /// Backward has passed through a call of the unit.
  void on_backward(Index unit);
  /// Every rank calls it. `is_typical` says that the step has taken all the memory that later ones
  /// will. Throws OverBudget if the first such step does not fit the budget that was given.
  void after_step(bool is_typical);

  /// Every data and tensor rank calls it alike, between steps.
  void apply(const Residencies& choices);
  /// Every rank calls it when a load has set the gradients' timings.
  void adopt_timings(bool are_chosen);
  bool has_chosen() const { return chosen_for_.has_value() || is_bound_; }

 private:
  /// What a unit's calls have shown. Sizes are the largest of one call.
  struct Seen {
    double kept_bytes = 0;
    /// What it keeps though it is told to be recomputed.
    double least_kept_bytes = 0;
    double shortest_seconds = 0;
    /// Those that backward has yet to pass through, and the most that there have been.
    double open_calls = 0;
    double most_open_calls = 0;
    double calls_in_step = 0;
  };

  void take_measurements();
  bool is_outgrown() const;
  void agree();
  void choose();
  double measure_link() const;
  void report() const;
  void sample();

  const EngineContext& context_;
  Weights& weights_;
  Gradients& gradients_;
  double budget_bytes_ = 0;
  /// Until it has chosen: the activations that may be kept before units are recomputed.
  double trial_room_bytes_ = 0;
  std::vector<Seen> seen_;
  Workload units_;
  Residencies choices_;
  std::optional<Workload> chosen_for_;
  /// A load has given the deferrals, which the first choice keeps.
  bool is_bound_ = false;
  /// The peak that the leanest choice would have.
  double base_bytes_ = 0;
  /// The process's peak may be from before the engine, so it counts only where it rises.
  double known_peak_bytes_ = 0;
  double sampled_bytes_ = 0;
  /// Of this step: whether each unit has kept its activations.
  std::vector<bool> has_kept_;
};

}  // namespace stretto::detail::inline strategies
