// The threads of one simulated process. They are real threads, but only one thread of a simulation
// runs at a time: the simulator's own, or one that an event has resumed, until that waits again. So
// code that blocks on Futures runs unchanged, and the seed still decides its history.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/threads.hpp"

namespace stretto::detail::inline transports {

class SimThreads final : public Scheduler {
 public:
  /// Its threads are resumed from that loop, and so freeze with it. `swap_state` is called before a
  /// thread runs and again after, for what a real process would have to itself.
  SimThreads(Loop& loop, std::function<void()> swap_state)
      : loop_(loop), swap_state_(std::move(swap_state)) {}
  ~SimThreads() override { unwind(); }
  SimThreads(const SimThreads&) = delete;
  SimThreads& operator=(const SimThreads&) = delete;

  Thread start(std::function<void()> work) override;
  bool wait(FutureState& awaited, Duration timeout) override;

  /// Ends the threads, by making each of their waits throw Error. Call it from the simulator's
  /// thread, with none of the process's own code on the stack.
  void unwind();
  /// When a thread last ran, or the latest deadline of a wait.
  TimePoint last_activity() const { return last_activity_; }

 private:
  struct Fiber;

  /// Runs the thread until it waits or ends.
  void resume(Fiber& fiber);
  /// Resumes it, unless the wait that is under way now has ended by then.
  std::function<void()> waker(Fiber& fiber);

  Loop& loop_;
  std::function<void()> swap_state_;
  std::vector<std::shared_ptr<Fiber>> fibers_;
  Fiber* running_ = nullptr;
  bool is_dead_ = false;
  TimePoint last_activity_;
};

}  // namespace stretto::detail::inline transports
