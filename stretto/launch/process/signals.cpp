#include "stretto/launch/process/signals.hpp"

#include <sys/signalfd.h>
#include <unistd.h>

namespace stretto::detail::inline launch {
namespace {

Descriptor open_signals(const std::vector<int>& numbers) {
  const sigset_t set = block_signals(numbers);
  return {signalfd(-1, &set, SFD_CLOEXEC), "watch for signals"};
}

}  // namespace

std::vector<int> stop_signals() {
  std::vector<int> numbers{SIGINT, SIGQUIT, SIGTERM, SIGUSR1};
  for (const int number : {SIGHUP, SIGPIPE}) {
    struct sigaction inherited{};
    sigaction(number, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) numbers.push_back(number);
  }
  return numbers;
}

sigset_t block_signals(const std::vector<int>& numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) sigaddset(&set, number);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  // If this process inherited it as ignored, children would vanish without a status.
  if (sigismember(&set, SIGCHLD) == 1) std::signal(SIGCHLD, SIG_DFL);
  return set;
}

SignalWatch::SignalWatch(AsioLoop& loop, const std::vector<int>& numbers,
                         std::function<void(int)> handler)
    : signals_(loop, open_signals(numbers)), handler_(std::move(handler)), scope_(loop) {
  scope_.post([this] { watch(); });
}

Future<> SignalWatch::watch() {
  while (true) {
    signalfd_siginfo caught{};
    while (read(signals_.number(), &caught, sizeof caught) > 0) {
      handler_(static_cast<int>(caught.ssi_signo));
    }
    co_await signals_.readable();
  }
}

}  // namespace stretto::detail::inline launch
