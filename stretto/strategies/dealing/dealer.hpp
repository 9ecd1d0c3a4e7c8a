// Deals the microbatches of Engine::run to the data ranks, in an engine with no pipeline.
//
// As a rule microbatch k goes to rank k modulo their number. With reproducible sums it does not
// matter who computes what, and the dealer makes two uses of that. It gives quick ranks more than
// slow ones (rounds.hpp). And now and then each rank repeats another's microbatch, and they compare
// the gradients' digests (verdict.hpp).
//
// Both need passes that a rank makes alone, at its own pace: see ShardedModel::work_alone. The
// first call does neither, and finds out whether passes allow that (audit.hpp). All that ranks
// decide together follows from one all-reduce at the start of a call. A rank that only follows its
// peers adds zeros to that, and they then do neither.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "stretto/strategies/autograd/autograd_hooks.hpp"
#include "stretto/strategies/dealing/audit.hpp"
#include "stretto/strategies/dealing/rounds.hpp"

namespace stretto::detail::inline strategies {

class Dealer {
 public:
  /// Runs forward and backward over the microbatch of that index.
  using Pass = std::function<void(std::int64_t index)>;

  Dealer(ShardedModel& model, AutogradHooks& hooks)
      : model_(model), context_(model.context()), hooks_(hooks) {}

  /// Whether a rank may be given any microbatch.
  bool adapts() const;
  /// `dealt` is the number of microbatches that this step has had before.
  void deal(std::int64_t count, std::int64_t dealt, const Pass& pass);
  /// For what an Audit cannot see.
  void hinder(Obstacle obstacle) { obstacle_ = std::max(obstacle_, obstacle); }
  /// Whether the pass that is running adds nothing to the gradient.
  bool is_repeating() const { return model_.works_alone() == Solo::drops; }

 private:
  struct Batch {
    std::int64_t count = 0;
    std::int64_t dealt = 0;
    const Pass& pass;
    /// Empty for an even deal.
    std::vector<Round> rounds;
    bool is_checked = false;
    /// By rank: its last microbatch, or -1. That is the one to be repeated.
    std::vector<std::int64_t> last;
    std::uint64_t own_digest = 0;
  };

  /// Each rank's row of numbers. Every rank gives as many.
  std::vector<std::vector<double>> gather(const std::vector<double>& own);
  std::vector<std::vector<std::uint64_t>> gather_digests(const std::vector<std::uint64_t>& own);
  void plan(Batch& batch);
  /// How many whole gradients this rank has room for.
  int room();
  std::int64_t buffer_versions() const;
  void join();

  /// Returns the gradient's digest if it `is_compared`.
  std::uint64_t compute(const Batch& batch, std::int64_t index, bool is_compared);
  void compute_own(Batch& batch, std::int64_t index);
  std::uint64_t repeat(const Batch& batch, std::int64_t index);
  void deal_evenly(Batch& batch);
  void deal_in_rounds(Batch& batch);
  void check(const Batch& batch);
  /// `earlier` is what this rank has got from that microbatch already.
  void arbitrate(const Batch& batch, std::int64_t index, std::optional<std::uint64_t> earlier);
  void give_up_checks(std::string_view why);
  void tell_checkpointer(CheckNews news) const;

  ShardedModel& model_;
  const EngineContext& context_;
  AutogradHooks& hooks_;
  /// Of this rank's latest passes.
  std::deque<double> seconds_;
  std::int64_t calls_ = 0;
  int room_ = 0;
  /// The microbatches of all ranks since the last check. A new rank is checked at once.
  std::int64_t unchecked_ = INT64_MAX / 2;
  std::uint64_t flips_ = 0;
  bool checks_ = context_.options.repeat_every > 0;
  bool is_audited_ = false;
  Obstacle obstacle_ = Obstacle::none;
};

}  // namespace stretto::detail::inline strategies
