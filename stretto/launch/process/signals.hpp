// Signals as events on a loop. Only the launcher and the agent use this: a rank leaves signals to
// its program.
#pragma once

#include <csignal>
#include <functional>
#include <vector>

#include "stretto/runtime/loop/asio_loop.hpp"
#include "stretto/runtime/scope.hpp"

namespace stretto::detail::inline launch {

/// The signals that ask a job to stop. SIGHUP and SIGPIPE are left out if they are ignored, as
/// SIGHUP is under nohup.
std::vector<int> stop_signals();

/// Blocks the signals in this thread, and so in the threads that it starts later. Returns their
/// set.
sigset_t block_signals(const std::vector<int>& numbers);

/// Calls `handler` for each signal that arrives. Call block_signals() before any thread starts, and
/// run the loop on the thread that owns this object. The signals are unblocked only in that thread,
/// and only while they are watched, so an early one waits and a late one cannot cut the clean-up
/// short.
class SignalWatch {
 public:
  SignalWatch(AsioLoop& loop, std::vector<int> numbers, std::function<void(int)> handler);

 private:
  Scope scope_;
};

}  // namespace stretto::detail::inline launch
