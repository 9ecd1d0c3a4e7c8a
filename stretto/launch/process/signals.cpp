#include "stretto/launch/process/signals.hpp"

#include <map>

#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/scope/scope_exit.hpp>

namespace stretto::detail::inline launch {
namespace {

// `timeout` signals its child and then its group, and a wrapper may pass Ctrl-C on. Such an echo
// must not count as a second signal, which would cut a save short.
constexpr Duration echo_time = std::chrono::milliseconds(20);

sigset_t change_mask(int how, const std::vector<int>& numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) sigaddset(&set, number);
  pthread_sigmask(how, &set, nullptr);
  return set;
}

Future<> watch(AsioLoop& loop, std::vector<int> numbers, std::function<void(int)> handler) {
  boost::asio::signal_set signals(loop.context());
  for (const int number : numbers) signals.add(number, boost::asio::signal_set::flags::restart);
  // Asio leaves the mask alone, and restores the default actions when the set is destroyed.
  change_mask(SIG_UNBLOCK, numbers);
  const boost::scope::scope_exit block_again([&] { change_mask(SIG_BLOCK, numbers); });
  std::map<int, TimePoint> quiet_until;
  while (true) {
    const Promise<int> caught;
    signals.async_wait([caught](const boost::system::error_code& error, int number) {
      if (!error) caught.fulfil(number);
    });
    const int number = co_await caught.future();
    if (number != SIGCHLD && loop.now() < quiet_until[number]) continue;
    quiet_until[number] = loop.now() + echo_time;
    handler(number);
  }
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
  const sigset_t set = change_mask(SIG_BLOCK, numbers);
  // If SIGCHLD was inherited as ignored, children would vanish without leaving a status.
  if (sigismember(&set, SIGCHLD) == 1) std::signal(SIGCHLD, SIG_DFL);
  return set;
}

SignalWatch::SignalWatch(AsioLoop& loop, std::vector<int> numbers, std::function<void(int)> handler)
    : scope_(loop) {
  scope_.post([&loop, numbers = std::move(numbers), handler = std::move(handler)] {
    watch(loop, numbers, handler);
  });
}

}  // namespace stretto::detail::inline launch
