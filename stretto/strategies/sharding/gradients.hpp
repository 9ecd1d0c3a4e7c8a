// Where a step's gradients are accumulated and reduced, in the master type. Autograd's results go
// straight into a buffer that is laid out like their flat parameter. reduce() hands it to the
// sharding actor, which makes the reduce-scatter and the all-reduce (sharding_actor.cpp), or to
// direct_reductions.cpp.
//
// A flat may be reduced any number of times in a step. Each rank adds its sum so far to the next
// reduction. Once that sum has crossed between the replicas only the first does, so that it counts
// exactly once. A user's strategy is given only what is new, and its result is added instead. A
// reproducible sum stays with its owner, which adds each pass to it.
//
// Two things wait for the step's last pass: the crossing in hybrid sharding, and all of a deferred
// reduction. Ranks with uneven inputs would not agree on which pass is the last, and a plain loop
// does not say. So it is taken to be the same one as in the step before, and flush() does the rest.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "stretto/strategies/engine_interface.hpp"
#include "stretto/strategies/sharding/direct_reductions.hpp"
#include "stretto/strategies/sharding/engine_context.hpp"
#include "stretto/strategies/sharding/settled_gradients.hpp"

namespace stretto::detail::inline strategies {

class Gradients {
 public:
  /// When a flat is reduced. It decides the order of sums, and is the same on every data rank.
  struct Timing {
    bool defers = false;
    /// The passes of the last step, or 0.
    std::int64_t passes = 0;
  };

  explicit Gradients(const EngineContext& context);

  PoolSizes pool_sizes() const;
  const Timing& timing(Index flat) const { return flats_[flat].timing; }
  /// Call it between steps.
  void set_timing(Index flat, Timing timing);

  void add(Index index, const at::Tensor& gradient);
  void add(Index index, const GradientWriter& write);
  /// Adds NaN to the first trainable parameter's gradient, as a backward pass might.
  void inject_nan();
  /// A pass has ended for the flat. Reduces it as far as is due.
  void end_pass(Index index);
  /// Reduces all that has waited for a pass which did not come.
  void flush();
  /// Starts summing the flat over all ranks, or without `crosses` over its shard group. A rank that
  /// has added nothing adds zeros.
  void reduce(Index index, bool crosses = true);

  // For reproducible sums, and passes that a rank makes alone.
  /// What is done to each flat's gradient as a pass ends for it.
  struct Inspection {
    bool digests = false;
    /// For an injected fault: flips the bit that this number picks.
    std::optional<std::uint64_t> flip;
  };
  void inspect(const Inspection& inspection);
  /// Of the gradients since inspect(). Any one bit changes it.
  std::uint64_t digest() const;
  /// Makes room to hold the next pass's gradient.
  void hold_next() { held_.emplace_back(flats_.size()); }
  /// In place of end_pass(): takes the flat's gradient out, to be held or dropped.
  void set_aside(Index index, bool holds);
  /// Adds the oldest gradient that each of these data ranks holds to the sums.
  void reduce_held(const std::vector<int>& holders, bool is_last);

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
  /// Where a flat's whole gradient lies.
  enum class Place {
    /// In a lasting buffer, which the sum is a range of.
    around_sum,
    /// In a lasting buffer apart from the sum.
    apart,
    /// In a buffer of the sharding actor's, while the flat is open.
    borrowed,
    /// In a tensor that goes once it is on its way straight to its owners.
    passing
  };

  struct State {
    Timing timing;
    /// The whole gradient, which this rank adds to.
    at::Tensor whole;
    Buffer borrowed;
    /// This rank's range of the reduced gradient.
    at::Tensor sum;
    /// What a user's strategy is summing, until it has been added to `sum`.
    at::Tensor addend;
    bool is_first_addend = false;
    std::int64_t passes = 0;
    /// `whole` holds gradients that have not been reduced yet.
    bool is_open = false;
    bool has_sum = false;
    /// The sum is over all replicas.
    bool has_crossed = false;
    /// A pass has ended since the last reduction that crossed.
    bool is_waiting = false;
    /// The sum is on its way to the host.
    bool is_in_transit = false;
    std::optional<Future<Buffer>> reduction;
  };

  Place place_of(Index flat) const;
  /// Whether the sums' memory is used again in the next step.
  bool keeps_sums(const DataGroups& groups) const;
  bool owes_sum(Index flat) const;
  const DataGroups& groups_of(Index flat) const { return *context_.table.flats[flat].groups; }
  void begin_gradient();
  void open(Index index);
  /// Completes the whole gradient, and inspects it.
  void close(Index index);
  /// Starts summing what `whole` has. `senders` are as for DirectReductions::start.
  void start_sum(Index index, bool crosses, const std::vector<int>& senders);
  void send_exactly(Index index, bool crosses);
  void send_to_strategy(Index index);
  void send(Index index, const Buffer& shard, bool crosses, std::optional<Buffer> host_copy);
  void send_directly(Index index, bool crosses, const std::vector<int>& senders);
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
  DirectReductions direct_;
  bool is_clear_ = true;
  Inspection inspection_;
  at::Tensor digest_;
  /// Oldest first, and each by flat.
  std::deque<std::vector<at::Tensor>> held_;
};

}  // namespace stretto::detail::inline strategies
