// Keeps ranks with unequal work in step. Whatever an engine does that needs the other ranks is a
// Move, announced in the CallLog before it is made. A rank that is out of work waits in a join,
// and meanwhile makes the ops that it reads from a working peer, with zeros for its own share.
//
// The engines of one set of ranks share an UnevenJoin, so a rank that waits in one serves them all.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "stretto/strategies/sharding/gather_cache.hpp"
#include "stretto/tensors/rank_context.hpp"

namespace stretto::detail::inline strategies {

struct Op {
  enum class Kind { enter, leave, reduce, sum, read, discard, step };
  Kind kind = Kind::step;
  /// A unit, flat or parameter; for `sum`, the number of elements.
  std::uint64_t subject = 0;
  Phase phase = Phase::forward;
  double lr = 0;
  std::uint64_t engine = 0;
  /// For `sum`, the module that asks, if any does.
  std::optional<std::uint64_t> stats_module;
  /// For `sum`, where the numbers are.
  bool is_on_host = false;
};

class UnevenJoin {
 public:
  static UnevenJoin& of(const World& world);
  UnevenJoin(RankContext& rank_context, std::vector<Rank> members)
      : rank_context_(rank_context), members_(std::move(members)) {}

  /// Returns the engine's number, which is the same on every rank.
  std::uint64_t enrol(std::function<void(const Op&)> follow);
  void withdraw(std::uint64_t engine) { engines_.erase(engine); }

  bool is_alone() const { return members_.size() == 1; }
  /// `what` completes "rank 2 ...", and must be the same on every rank.
  void announce(const Op& op, std::string what);
  /// For what every rank must do itself.
  void announce(std::string what);
  /// Returns once all that this rank has announced has matched.
  void verify();

  /// Follows until every rank has come to a join. `where` is the call that this rank waits in.
  void join(const std::string& where) { join_and_follow(where, true); }
  /// Follows until every rank is here.
  void finish();

 private:
  /// True if some rank has more work after it.
  bool join_and_follow(const std::string& where, bool has_more_work);
  void follow(Entry entry, const std::string& where);
  void record(Entry entry);

  RankContext& rank_context_;
  const std::vector<Rank> members_;
  std::map<std::uint64_t, std::function<void(const Op&)>> engines_;
  std::uint64_t enrolled_ = 0;
};

}  // namespace stretto::detail::inline strategies
