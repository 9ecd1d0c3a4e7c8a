// A thread of events with a clock. Actors reach time only through it, so the same code runs in
// real time and in the simulator's.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <source_location>
#include <string>

#include "stretto/runtime/error.hpp"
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
  /// Any thread. False before the loop has been started, and once it has stopped.
  virtual bool is_running() const = 0;
  /// Any thread. Runs `work` later, in the order posted. `work` must not throw.
  virtual void post(std::function<void()> work) = 0;
  /// Loop thread. `work` may destroy its own timer, and must not throw.
  virtual Timer call_at(TimePoint when, std::function<void()> work) = 0;
  /// Any thread. Runs long or blocking `work` away from the loop. `work` must not throw.
  virtual void offload(std::function<void()> work) = 0;

  /// Aborts if the caller may not touch state that belongs to this loop. The thread that runs the
  /// loop may, also if it does so inline. While the loop does not run any thread may, so that such
  /// state can be built and destroyed. It costs a few nanoseconds, and is on in every build.
  void assert_on_loop(std::source_location where = std::source_location::current()) const {
    if (is_current()) return;
    invariant(!is_running(), "only the thread that runs a loop touches its state", where);
  }

  /// Lets another thread see that one actor keeps the loop from all other work.
  struct Occupancy {
    /// The name of the actor whose code runs now, or null.
    std::atomic<const std::string*> actor = nullptr;
    /// How often an actor's code has been entered.
    std::atomic<std::uint64_t> entries = 0;
  };
  Occupancy occupancy;
};

}  // namespace detail::inline runtime
}  // namespace stretto
