// Catches the signals that ask a job to save and stop, and restores their handlers when it is
// destroyed. SIGHUP and SIGPIPE are among them only where they would kill the process.
#pragma once

#include <array>
#include <csignal>

namespace stretto::detail::inline training {

/// At most one may live at a time.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// The first signal that was caught, or 0.
  static int caught();

 private:
  static constexpr std::array numbers{SIGINT, SIGTERM, SIGUSR1, SIGHUP, SIGPIPE};
  std::array<struct sigaction, numbers.size()> before_{};
};

}  // namespace stretto::detail::inline training
