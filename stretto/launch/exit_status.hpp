// How processes end, as reports and exit statuses show it.
#pragma once

#include <array>
#include <csignal>
#include <string>
#include <utility>

namespace stretto::detail::inline launch {

/// How a process ended: by a signal, or else with a status.
struct Exit {
  int status = 0;
  int signal = 0;
};

constexpr int status_of_signal(int signal) { return 128 + signal; }

/// glibc has sigabbrev_np only from 2.32.
inline std::string signal_name(int signal) {
  constexpr auto names = std::to_array<std::pair<int, const char*>>({{SIGHUP, "SIGHUP"},
                                                                     {SIGINT, "SIGINT"},
                                                                     {SIGQUIT, "SIGQUIT"},
                                                                     {SIGILL, "SIGILL"},
                                                                     {SIGTRAP, "SIGTRAP"},
                                                                     {SIGABRT, "SIGABRT"},
                                                                     {SIGBUS, "SIGBUS"},
                                                                     {SIGFPE, "SIGFPE"},
                                                                     {SIGKILL, "SIGKILL"},
                                                                     {SIGUSR1, "SIGUSR1"},
                                                                     {SIGSEGV, "SIGSEGV"},
                                                                     {SIGUSR2, "SIGUSR2"},
                                                                     {SIGPIPE, "SIGPIPE"},
                                                                     {SIGALRM, "SIGALRM"},
                                                                     {SIGTERM, "SIGTERM"},
                                                                     {SIGXCPU, "SIGXCPU"},
                                                                     {SIGXFSZ, "SIGXFSZ"},
                                                                     {SIGSYS, "SIGSYS"}});
  for (const auto& [number, name] : names) {
    if (number == signal) return name;
  }
  return "signal " + std::to_string(signal);
}

/// As in "was killed by SIGKILL".
inline std::string describe(Exit exit) {
  return exit.signal != 0 ? "was killed by " + signal_name(exit.signal)
                          : "exited with status " + std::to_string(exit.status);
}

}  // namespace stretto::detail::inline launch
