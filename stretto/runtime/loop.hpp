// A thread of events with a clock. Actors reach time only through it, so the same code runs in
// real time and in the simulator's.
#pragma once

#include <functional>
#include <memory>

#include "stretto/runtime/types.hpp"

namespace stretto {

/// A scheduled call. Destroying or overwriting it cancels the call. It belongs to its loop's
/// thread.
class [[nodiscard]] Timer {
 public:
  Timer() = default;
  explicit Timer(std::shared_ptr<void> pending) : pending_(std::move(pending)) {}
  Timer(Timer&&) = default;
  Timer& operator=(Timer&&) = default;

 private:
  std::shared_ptr<void> pending_;
};

namespace detail::inline runtime {

class Loop {
 public:
  virtual ~Loop() = default;

  /// Any thread.
  virtual TimePoint now() const = 0;
  /// Any thread. Whether the caller is the thread that runs the loop, and so must never block.
  virtual bool is_current() const = 0;
  /// Any thread. Runs `work` later, in the order posted. `work` must not throw.
  virtual void post(std::function<void()> work) = 0;
  /// Loop thread. `work` may destroy its own timer, and must not throw.
  virtual Timer call_at(TimePoint when, std::function<void()> work) = 0;
  /// Any thread. Runs long or blocking `work` away from the loop. `work` must not throw.
  virtual void offload(std::function<void()> work) = 0;
};

}  // namespace detail::inline runtime
}  // namespace stretto
