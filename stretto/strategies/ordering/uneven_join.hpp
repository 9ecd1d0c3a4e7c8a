// Lets ranks have uneven inputs: fewer microbatches in a step than their peers, or fewer steps.
//
// Whatever an engine does that needs the other data ranks is an Op, and is entered in the call log
// before it is carried out. A rank that is out of work waits in a join. Meanwhile it follows its
// peers: it reads each op from the previous member's log and carries it out too, with zeros for
// its own share. So every rank makes the same collective calls, and none waits for one in vain.
//
// Each rank comes to a join with what it wants to do next. Those that want the most urgent thing
// leave and do it, and the others come to the next join, where they follow it. So a rank may read
// or write a gradient while its peers are at their step already, or have finished.
//
// The engines of one set of ranks share an UnevenJoin, so a rank that waits in one serves them all.
//
// Why it is right. Take one join. A position is an index into the members' common log. Rank r
// arrives at position p(r), and starts an all-reduce for the maximum P of all p(r). That call is in
// a lane outside the log, so it takes no position and holds up no other call. Three things hold:
//
//   1. All members' logs are prefixes of one sequence. Otherwise the call log fails the job.
//   2. A rank's position grows only by what its own thread does, and following an op adds the same
//      entries as doing it first hand: the op, and the collective calls that it makes.
//   3. A rank logs `Joined` as it leaves, and leaves only once it knows P and has reached it.
//
// No rank follows past the join. The entry at P is first written by a rank that is not following.
// That rank arrived no later than P, so it has left the join, and by 3 the entry is `Joined`. A
// rank reads only the entry at its own position, and never follows `Joined`. Nor can it skip P,
// which by 2 lies between two ops. So it stops at P, even if its own all-reduce has not completed
// while a faster neighbour is in the next step already. By 3 no rank leaves sooner, so all leave at
// P.
//
// It ends. The rank that arrives at P follows nobody, and so writes every entry below P from its
// own program. Each entry travels round the ring of members: a rank that is still working writes it
// itself, and one that has arrived copies it from the previous member. So each collective call
// below P gets all its members, every rank arrives, the all-reduce completes, and every rank can
// read its way up to P. An entry below P that a waiting rank cannot follow, such as a call on the
// World, becomes a mismatch that names both ranks. A peer that is lost or stalls fails the
// all-reduce, which has the deadline of any collective call.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "stretto/strategies/ordering/ops.hpp"
#include "stretto/tensors/rank_context.hpp"

namespace stretto::detail::inline strategies {

/// Later ones go first. That is their order in a step, backwards, and a rank that wants one is past
/// those that come before it.
enum class Urgency { leave, finish, step, write, read };

/// How a join has ended for a rank that has left it.
struct Turn {
  /// The place among the members of the first one that has left.
  int leader = 0;
  /// Whether all members wanted the same.
  bool is_unanimous = true;
  /// Whether any member has run a backward pass whose gradient is not settled.
  bool has_unsettled = false;
};

class UnevenJoin {
 public:
  /// The one that belongs to this set of ranks. It is made on first use.
  static UnevenJoin& of(const World& world);
  UnevenJoin(RankContext& rank_context, std::vector<Rank> members)
      : rank_context_(rank_context), members_(std::move(members)) {}

  struct Member {
    /// Carries out an op that a peer has logged for this engine.
    std::function<void(const Op&)> apply;
    std::function<bool()> has_unsettled;
    /// The other sets of ranks among which its ops make calls.
    std::vector<std::vector<Rank>> groups;
  };
  /// Returns the engine's number, which is the same on every rank.
  std::uint64_t add_engine(Member engine);
  void remove_engine(std::uint64_t engine) { engines_.erase(engine); }

  bool is_alone() const { return members_.size() == 1; }
  /// Enters the value in the call log of these ranks. It does not wait for the comparison.
  void log(const LoggedValue& value);
  /// Returns once all that this rank has logged, in any group, has matched.
  void verify();

  /// Follows the other ranks until none wants anything more urgent. Ranks that want to read take
  /// turns, unless their `fingerprint` is the same. `method` is what this rank waits in, for
  /// reports.
  Turn join(const std::string& method, Urgency urgency, std::uint64_t fingerprint = 0);

  /// For a program that has ended: waits in all of its joins at once, for as long as the others
  /// take. Every member calls it before it leaves the job. It returns early if a peer does what
  /// this rank cannot follow, or without `follows`, anything. Leaving then fails the job, with a
  /// report that names both. A call in any other group fails it at once.
  static void join_to_leave(const std::vector<UnevenJoin*>& joins, bool follows);

 private:
  class Wait;

  bool has_unsettled() const;
  /// False if the peer's program does something that this rank's does not.
  bool follow(LogEntry entry);
  void record(LogEntry entry);

  RankContext& rank_context_;
  const std::vector<Rank> members_;
  std::map<std::uint64_t, Member> engines_;
  std::uint64_t engines_added_ = 0;
  /// Of every engine that there has been.
  std::set<std::vector<Rank>> groups_;
  bool has_logged_ = false;
};

}  // namespace stretto::detail::inline strategies
