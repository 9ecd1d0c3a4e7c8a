// How the coordinator tells a node that is frozen or cut off from one that is merely busy.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "stretto/actors/protocol.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

Duration beat_interval(Duration heartbeat_timeout);

/// Beats for its node, from a loop that runs no long work.
class Heartbeat : public Actor {
 public:
  explicit Heartbeat(Duration interval) : interval_(interval) {}

 private:
  void on_start() override { beat(); }
  void beat();

  Duration interval_;
  Timer next_;
};

/// Measures silence in its owner's ticks, not by the clock, so that a coordinator that was itself
/// suspended blames nobody when it wakes.
class LivenessTracker {
 public:
  explicit LivenessTracker(Duration interval) : interval_(interval) {}

  Duration interval() const { return interval_; }
  /// The node must be heard from again within `timeout`.
  void expect(Rank node, Duration timeout);
  /// For good: a rank's last beat may come after the news of its exit.
  void forget(Rank node);
  /// True if it is overdue, or will be within the few beats by which the nodes of one host differ.
  bool is_fading(Rank node) const;
  /// Call it every interval. Returns the nodes that are now overdue, and forgets them.
  std::vector<Rank> tick();

 private:
  Duration interval_;
  std::map<Rank, Duration> patience_;
  std::set<Rank> forgotten_;
};

}  // namespace stretto::detail::inline actors
