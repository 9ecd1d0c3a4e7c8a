#include "stretto/actors/heartbeat.hpp"

#include <algorithm>

namespace stretto::detail::inline actors {

Duration beat_interval(Duration heartbeat_timeout) {
  constexpr int beats_per_timeout = 8;
  return std::min<Duration>(heartbeat_timeout / beats_per_timeout, std::chrono::milliseconds(500));
}

void Heartbeat::beat() {
  find<control::ToCoordinator>(control::coordinator_node, control::coordinator_name)
      .send(control::Beat{});
  next_ = after(interval_, [this] { beat(); });
}

void LivenessTracker::expect(Rank node, Duration timeout) {
  if (!forgotten_.contains(node)) time_left_[node] = timeout + interval_;
}

void LivenessTracker::forget(Rank node) {
  time_left_.erase(node);
  forgotten_.insert(node);
}

bool LivenessTracker::is_nearly_overdue(Rank node) const {
  const auto found = time_left_.find(node);
  return found == time_left_.end() || found->second <= 3 * interval_;
}

std::vector<Rank> LivenessTracker::tick() {
  std::vector<Rank> overdue;
  for (auto& [node, time_left] : time_left_) {
    time_left -= interval_;
    if (time_left <= Duration::zero()) overdue.push_back(node);
  }
  for (const Rank node : overdue) forget(node);
  return overdue;
}

}  // namespace stretto::detail::inline actors
