// Heartbeats, by which the coordinator notices a rank or host that is frozen or cut off. They come
// from a thread of their own, so a rank that is merely busy goes on beating.
#pragma once

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "stretto/actors/protocol.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

Duration beat_interval(Duration heartbeat_timeout);
/// That of a detached job's agent. It is over before the coordinator gives up on the agent.
inline Duration lease_time(Duration heartbeat_timeout) {
  return heartbeat_timeout - beat_interval(heartbeat_timeout);
}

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
  LivenessTracker() = default;
  explicit LivenessTracker(Duration interval) : interval_(interval) {}

  Duration interval() const { return interval_; }
  /// The node must be heard from again within `timeout`.
  void expect(Rank node, Duration timeout);
  /// Stops watching the node for good, since a rank's last beat may come after the news of its
  /// exit.
  void forget(Rank node);
  /// True if it is overdue, or will be within the few beats by which the nodes of one host differ.
  bool is_nearly_overdue(Rank node) const;
  /// Call it every interval. Returns the nodes that are now overdue, and forgets them.
  std::vector<Rank> tick();

  auto wire_fields() {
    auto& [interval, time_left, forgotten] = *this;
    return std::tie(interval, time_left, forgotten);
  }

 private:
  Duration interval_{};
  std::map<Rank, Duration> time_left_;
  std::set<Rank> forgotten_;
};

}  // namespace stretto::detail::inline actors
