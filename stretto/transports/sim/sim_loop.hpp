// The simulator's clock, and the loops that share it. Events run by time, and at equal times in the
// order in which they were scheduled.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/threads.hpp"

namespace stretto::detail::inline transports {

class EventQueue {
 public:
  using Key = std::pair<TimePoint, std::uint64_t>;

  explicit EventQueue(std::uint64_t seed) : random_(seed) {}

  TimePoint now() const { return now_; }
  Duration draw(Duration least, Duration most);

  Key add(TimePoint when, std::function<void()> work);
  void remove(const Key& key);
  /// Runs the next event, if one is due by `limit`.
  bool step(TimePoint limit = TimePoint::max());
  void run_to(TimePoint limit);
  void clear();

 private:
  std::mt19937_64 random_;
  TimePoint now_;
  std::uint64_t added_ = 0;
  std::map<Key, std::function<void()>> events_;
};

class SimLoop final : public Loop {
 public:
  explicit SimLoop(EventQueue& event_queue) : event_queue_(event_queue) {}

  TimePoint now() const override { return event_queue_.now(); }
  /// The simulator's thread counts as that of every loop in it. While a simulated thread runs, no
  /// loop does.
  bool is_current() const override { return Scheduler::of_this_thread() == nullptr; }
  bool is_running() const override { return is_current(); }
  void post(std::function<void()> work) override { post_at(now(), std::move(work)); }
  Timer call_at(TimePoint when, std::function<void()> work) override;
  void offload(std::function<void()> work) override;

  EventQueue::Key post_at(TimePoint when, std::function<void()> work);

  void freeze() { frozen_ = true; }
  void thaw();
  void drop_held_work() { std::exchange(held_, {}); }

 private:
  EventQueue& event_queue_;
  bool frozen_ = false;
  /// What fell due while frozen. It is kept, since dropping a promise would tell its waiter.
  std::vector<std::function<void()>> held_;
};

}  // namespace stretto::detail::inline transports
