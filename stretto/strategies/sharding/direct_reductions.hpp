// Reductions in which each part of a gradient goes straight to its owner, which adds the parts on
// the caller's stream. The sharding actor moves the bytes meanwhile.
//
// A narrow wire needs that, because a ring would round a sum again at every hop. It takes up to
// three transfers: within the shard group, to an owner among the replicas, and from that owner to
// all of them.
//
// So does a reproducible sum, whose one transfer among all data ranks takes the place of the first
// two. The owner adds each pass's parts to its sum in the order of the ranks, which is that of the
// microbatches. A sum starts as +0 and so is never -0, which makes an idle rank's zeros change no
// bit.
#pragma once

#include <functional>
#include <list>

#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

/// A transfer starts only in these methods, so every rank must call them at the same points.
class DirectReductions {
 public:
  explicit DirectReductions(const EngineContext& context) : context_(context) {}

  struct Options {
    /// Without it, the replicas do not get each other's sums.
    bool crosses = true;
    /// These two are for a sum in order: whether it begins here, and the data ranks that have a
    /// part in this turn. Empty means all. The others need no `whole`.
    bool is_first = true;
    std::vector<int> senders;
  };

  /// Leaves this rank's range of the sum in `sum`, and then calls `done`. On a narrow wire, `whole`
  /// is not read once it returns. In order, `whole` is kept, and added to what `sum` has.
  void start(const FlatParameter& flat, const at::Tensor& whole, const at::Tensor& sum,
             const Options& options, std::function<void()> done);
  /// Ends the reduction of that label if it is under way.
  void finish(const std::string& label);

 private:
  enum class Stage { in_order, in_group, to_owner, from_owner };

  struct Reduction {
    std::string label;
    const DataGroups& groups;
    at::Tensor sum;
    bool crosses = false;
    std::function<void()> done;
    bool is_first = true;
    Stage stage = Stage::in_group;
    /// The reductions that have started since its transfer did.
    int age = 0;
    std::optional<Future<Buffer>> transfer;
    /// What arrives from each member, and the values that it is for.
    std::vector<std::pair<at::Tensor, at::Tensor>> arrivals;
  };

  void launch_narrowly(Reduction& reduction, Stage stage, const at::Tensor& values) const;
  void launch_in_order(Reduction& reduction, const at::Tensor& whole,
                       const std::vector<int>& senders) const;
  void spread_exactly(Reduction& reduction) const;
  /// Ends its transfer, and starts the next. False if there is none.
  bool advance(Reduction& reduction) const;

  const EngineContext& context_;
  std::list<Reduction> open_;
};

}  // namespace stretto::detail::inline strategies
