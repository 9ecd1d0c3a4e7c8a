// The work that has been posted to a loop, in one order for all threads, and the handshake by which
// the loop's thread falls asleep without missing any.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

namespace stretto::detail::inline runtime {

class RunQueue {
 public:
  RunQueue() = default;
  RunQueue(const RunQueue&) = delete;
  RunQueue& operator=(const RunQueue&) = delete;
  /// Destroying an item may post another, so this drains the queue.
  ~RunQueue() {
    while (const auto dropped = take()) continue;
  }

  /// Any thread.
  void push(std::function<void()>&& work) {
    const std::scoped_lock lock(mutex_);
    posted_.push_back(std::move(work));
    has_posted_.store(true, std::memory_order_release);
  }

  /// Any thread. Makes the loop's thread look for work once more before it sleeps. True if it is
  /// asleep already, so that the caller must wake it.
  bool wake() {
    const std::scoped_lock lock(mutex_);
    is_wake_requested_ = true;
    return std::exchange(is_asleep_, false);
  }

  /// For the loop's thread. False if a wake-up has been requested, so that it must stay awake.
  bool fall_asleep() {
    const std::scoped_lock lock(mutex_);
    return is_asleep_ = !std::exchange(is_wake_requested_, false);
  }
  void wake_up() {
    const std::scoped_lock lock(mutex_);
    is_asleep_ = false;
  }

  // The rest is for whichever thread runs the loop.

  bool empty() const {
    return next_ == batch_.size() && !has_posted_.load(std::memory_order_acquire);
  }

  /// The oldest work, or nothing.
  std::function<void()> take() {
    if (empty()) return {};
    if (next_ == batch_.size()) {
      batch_.clear();
      next_ = 0;
      const std::scoped_lock lock(mutex_);
      batch_.swap(posted_);
      has_posted_.store(false, std::memory_order_relaxed);
      is_wake_requested_ = false;
    }
    return std::exchange(batch_[next_++], nullptr);
  }

 private:
  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;
  std::atomic<bool> has_posted_ = false;
  bool is_wake_requested_ = false;
  bool is_asleep_ = false;
  std::vector<std::function<void()>> batch_;
  std::size_t next_ = 0;
};

}  // namespace stretto::detail::inline runtime
