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
  if (!forgotten_.contains(node)) patience_[node] = timeout + interval_;
}

void LivenessTracker::forget(Rank node) {
  patience_.erase(node);
  forgotten_.insert(node);
}

bool LivenessTracker::is_fading(Rank node) const {
  const auto found = patience_.find(node);
  return found == patience_.end() || found->second <= 3 * interval_;
}

std::vector<Rank> LivenessTracker::tick() {
  std::vector<Rank> overdue;
  for (auto& [node, patience] : patience_) {
    patience -= interval_;
    if (patience <= Duration::zero()) overdue.push_back(node);
  }
  for (const Rank node : overdue) forget(node);
  return overdue;
}

}  // namespace stretto::detail::inline actors
