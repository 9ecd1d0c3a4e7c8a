#include "stretto/runtime/support/timeline.hpp"

#include <utility>

namespace stretto::detail::inline runtime {

std::deque<Span> Timeline::stop() {
  const std::scoped_lock lock(mutex_);
  recording_ = false;
  return std::exchange(spans_, {});
}

void Timeline::record(Span span) {
  if (!recording_) return;
  const std::scoped_lock lock(mutex_);
  if (spans_.size() == capacity) spans_.pop_front();
  spans_.push_back(std::move(span));
}

std::vector<Span> Timeline::spans() const {
  const std::scoped_lock lock(mutex_);
  return {spans_.begin(), spans_.end()};
}

}  // namespace stretto::detail::inline runtime
