#include "stretto/transports/sim/sim_loop.hpp"

#include <algorithm>
#include <memory>

namespace stretto::detail::inline transports {

Duration EventQueue::draw(Duration least, Duration most) {
  // The standard's distributions differ between libraries, and a seed must replay anywhere.
  const auto choices = static_cast<std::uint64_t>((most - least).count()) + 1;
  return least + Duration(static_cast<Duration::rep>(random_() % choices));
}

EventQueue::Key EventQueue::add(TimePoint when, std::function<void()> work) {
  const Key key{std::max(when, now_), added_++};
  events_.emplace(key, std::move(work));
  return key;
}

void EventQueue::remove(const Key& key) {
  // Destroying the work may change the event queue, so it leaves the map first.
  const auto removed = events_.extract(key);
}

bool EventQueue::step(TimePoint limit) {
  if (events_.empty() || events_.begin()->first.first > limit) return false;
  const auto event = events_.extract(events_.begin());
  now_ = event.key().first;
  event.mapped()();
  return true;
}

void EventQueue::run_to(TimePoint limit) {
  while (step(limit)) {
  }
  now_ = std::max(now_, limit);
}

void EventQueue::clear() {
  while (!events_.empty()) remove(events_.begin()->first);
}

EventQueue::Key SimLoop::post_at(TimePoint when, std::function<void()> work) {
  return event_queue_.add(when, [this, work = std::move(work)]() mutable {
    // After a thaw, what was held goes first.
    if (frozen_ || !held_.empty()) {
      held_.push_back(std::move(work));
    } else {
      work();
    }
  });
}

Timer SimLoop::call_at(TimePoint when, std::function<void()> work) {
  struct Pending {
    explicit Pending(EventQueue& event_queue) : event_queue(event_queue) {}
    ~Pending() { event_queue.remove(key); }
    EventQueue& event_queue;
    EventQueue::Key key;
    std::function<void()> work;
  };
  auto pending = std::make_shared<Pending>(event_queue_);
  pending->work = std::move(work);
  pending->key = post_at(when, [weak = std::weak_ptr(pending)] {
    if (const auto alive = weak.lock()) std::exchange(alive->work, {})();
  });
  return Timer(std::move(pending));
}

void SimLoop::offload(std::function<void()> work) {
  post_at(now() + event_queue_.draw({}, std::chrono::milliseconds(1)), std::move(work));
}

void SimLoop::thaw() {
  frozen_ = false;
  event_queue_.add(now(), [this] {
    if (frozen_) return;
    for (const auto& work : std::exchange(held_, {})) work();
  });
}

}  // namespace stretto::detail::inline transports
