// Signals as events on a loop. For the launcher and the agent only: a rank leaves signals alone.
#pragma once

#include <csignal>
#include <functional>
#include <vector>

#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/runtime/scope.hpp"

namespace stretto::detail::inline launch {

/// Those that ask a job to stop. SIGHUP and SIGPIPE are not among them where they are ignored, as
/// the first is under nohup.
std::vector<int> stop_signals();

/// Blocks them in this thread, and so in those that it goes on to start. Returns their set.
sigset_t block_signals(const std::vector<int>& numbers);

/// Build it before any thread. The signals stay blocked after it, so that a late one cannot cut
/// short the cleaning up.
class SignalWatch {
 public:
  SignalWatch(AsioLoop& loop, const std::vector<int>& numbers, std::function<void(int)> handler);

 private:
  Future<> watch();

  Watched signals_;
  std::function<void(int)> handler_;
  Scope scope_;
};

}  // namespace stretto::detail::inline launch
