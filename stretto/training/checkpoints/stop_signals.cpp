#include "stretto/training/checkpoints/stop_signals.hpp"

#include <array>
#include <atomic>
#include <csignal>

#include <unistd.h>

namespace stretto::detail::inline training {
namespace {

constexpr std::array numbers{SIGINT, SIGTERM, SIGUSR1, SIGHUP, SIGPIPE};
std::array<struct sigaction, numbers.size()> earlier_actions{};
/// Only the ranks of a simulation have several.
std::atomic<int> living = 0;
std::atomic<int> first_caught = 0;
std::atomic<pid_t> catcher = 0;

void note(int number, siginfo_t* origin, void* /*context*/) {
  int none = 0;
  // SIGTERM or a closed pipe is how a program ends the workers that it has forked.
  const bool ends_a_worker = number != SIGINT && number != SIGUSR1 && getpid() != catcher;
  // A scheduler's signal may come twice, directly and through the launcher. A second Ctrl-C comes
  // from the terminal, and means "now".
  const bool is_urgent = !first_caught.compare_exchange_strong(none, number) && number == SIGINT &&
                         origin->si_code == SI_KERNEL;
  if (!is_urgent && !ends_a_worker) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

StopSignals::StopSignals() {
  if (living++ > 0) return;
  first_caught = 0;
  catcher = getpid();
  struct sigaction action{};
  action.sa_sigaction = note;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    const int number = numbers[index];
    sigaction(number, nullptr, &earlier_actions[index]);
    if ((number != SIGHUP && number != SIGPIPE) || earlier_actions[index].sa_handler == SIG_DFL)
      sigaction(number, &action, nullptr);
  }
}

// Once a signal has been caught, the handlers stay: the program is exiting, and a late duplicate of
// the signal must not kill it.
StopSignals::~StopSignals() {
  if (--living > 0 || caught() != 0) return;
  for (std::size_t index = 0; index < numbers.size(); ++index)
    sigaction(numbers[index], &earlier_actions[index], nullptr);
}

int StopSignals::caught() { return first_caught; }

}  // namespace stretto::detail::inline training
