// Starting a thread, and sleeping on one. A thread that does both through this header, and waits
// only on Futures, can be run by the simulator, which takes turns among threads in virtual time.
#pragma once

#include <functional>
#include <memory>

#include "stretto/runtime/future.hpp"

namespace stretto::detail::inline runtime {

/// Destroying it waits for the thread's end.
using Thread = std::shared_ptr<void>;

/// Stands in for the kernel, for the threads that it has started.
class Scheduler {
 public:
  virtual ~Scheduler() = default;

  virtual Thread start(std::function<void()> work) = 0;
  /// As FutureState::wait.
  virtual bool wait(FutureState& awaited, Duration timeout) = 0;

  /// That of the calling thread, or null.
  static Scheduler*& of_this_thread();
};

/// `work` must not throw.
Thread start_thread(std::function<void()> work);
void sleep_for(Duration delay);

}  // namespace stretto::detail::inline runtime
