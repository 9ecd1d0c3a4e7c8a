// Catches the signals that ask a job to save and stop, and restores their handlers when it is
// destroyed. SIGHUP and SIGPIPE are among them only where they would kill the process.
#pragma once

namespace stretto::detail::inline training {

/// The first one that lives sets the handlers, and the last restores them.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// The first signal that was caught, or 0.
  static int caught();
};

}  // namespace stretto::detail::inline training
