#include "stretto/launch/process/agent_processes.hpp"

#include <cerrno>
#include <thread>

#include <unistd.h>

#include "stretto/launch/process/children.hpp"

namespace stretto::detail {
using namespace std::chrono_literals;
namespace {

// As much as a pipe holds.
constexpr std::size_t piece_bytes = std::size_t{64} << 10;
// A flood on standard error must not starve the loop, nor fill a mailbox.
constexpr Duration relay_pause = 10ms;
// Then ssh is taken to be stuck on a host that does not answer.
constexpr Duration dismissal_grace = 1s;
// More than an agent takes to give up on a process that will not die.
constexpr Duration signal_grace = 6s;
// A request to stop that is sent to every process must not end ssh, and with it ranks that are
// saving. An agent still reads them.
constexpr std::array stop_requests{SIGINT, SIGTERM, SIGUSR1};
// A host has two snapshots for each of its ranks at most.
constexpr std::size_t most_notices = std::size_t{2} * max_ranks;

bool is_interrupted() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGINT) == 1;
}

}  // namespace

std::vector<RescueNotice> Carriers::dismiss(bool has_succeeded, Duration patience) {
  for (Carrier& carrier : carriers_) {
    if (has_succeeded) write_all(carrier.input.number(), "!");
    carrier.input = {};
  }
  const auto is_leaving = [](const Carrier& each) {
    return each.process != 0 && !each.is_rescuing;
  };
  signal(SIGCONT);
  wait_while([](const Carrier& each) { return each.is_running() && !each.is_rescuing; },
             dismissal_grace);
  signal(dismissal_signal);
  wait_while(is_leaving, signal_grace);
  // Ctrl-C ends the wait for a rescue, and not the rescue.
  wait_while(
      [](const Carrier& each) {
        return each.is_running() && each.is_rescuing && !is_interrupted();
      },
      patience);
  signal(SIGKILL, is_interrupted());
  wait_while([](const Carrier& each) { return each.process != 0; }, dismissal_grace);
  for (Carrier& carrier : carriers_) {
    carrier.process = 0;
    carrier.has_survivor = false;
  }
  return std::move(notices_);
}

void Carriers::start(int host, const Command& command, const Briefing& briefing) {
  Pipe input = make_pipe();
  Pipe errors = make_pipe();
  write_briefing(input.write_end.number(), briefing);
  // Its output is dropped: login scripts chat there, and a terminal would echo the secret.
  const Descriptor null = open_null();
  const pid_t process =
      spawn(command, {{input.read_end.number(), null.number(), errors.write_end.number()},
                      dismissal_signal,
                      stop_requests});
  Carrier& carrier = carriers_.emplace_back(loop_, host, process, std::move(input.write_end),
                                            std::move(errors.read_end));
  scope_.post([this, &carrier] { listen(carrier); });
}

void Carriers::collect() {
  for (Carrier& carrier : carriers_) {
    const std::optional<Reaped> ended = carrier.process != 0 ? reap(carrier.process) : std::nullopt;
    if (!ended) continue;
    carrier.process = 0;
    carrier.has_survivor = ended->exit.signal != 0;
    relay(carrier);  // Its last words come before the news.
    observer_.on_exit(carrier.host, ended->exit);
  }
}

Future<> Carriers::listen(Carrier& carrier) {
  while (true) {
    const ssize_t got = relay(carrier);
    if (got == 0 || (got < 0 && errno != EAGAIN)) co_return;
    co_await (got > 0 ? scope_.sleep(relay_pause) : carrier.errors.readable());
  }
}

ssize_t Carriers::hear(Carrier& carrier, std::string& rest) {
  std::string piece(piece_bytes, '\0');
  const ssize_t got = read(carrier.errors.number(), piece.data(), piece.size());
  if (got == 0) carrier.has_survivor = false;
  piece.resize(std::max<ssize_t>(got, 0));
  for (std::string_view left = piece; !left.empty();) {
    const std::string_view line = left.substr(0, std::min(left.find('\n'), left.size()) + 1);
    left.remove_prefix(line.size());
    const std::optional<RescueNotice> notice = RescueNotice::parse(line);
    if (!notice) {
      rest += line;
    } else if (notice->kind == RescueNotice::Kind::begun) {
      carrier.is_rescuing = true;
    } else if (notices_.size() < most_notices) {
      notices_.push_back(*notice);
    }
  }
  return got;
}

ssize_t Carriers::relay(Carrier& carrier) {
  std::string rest;
  const ssize_t got = hear(carrier, rest);
  if (!rest.empty()) observer_.on_stderr(carrier.host, std::move(rest));
  return got;
}

// To its whole group, as a remote shell may be a script.
void Carriers::signal(int number, bool spares_rescuers) {
  for (const Carrier& carrier : carriers_) {
    if (carrier.process != 0 && !(spares_rescuers && carrier.is_rescuing))
      kill(-carrier.process, number);
  }
}

void Carriers::wait_while(const std::function<bool(const Carrier&)>& is_awaited,
                          Duration patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (Carrier& carrier : carriers_) {
    while (carrier.is_running()) {
      if (carrier.process != 0 && reap(carrier.process)) carrier.process = 0;
      std::string ignored;
      hear(carrier, ignored);
      if (!is_awaited(carrier) || std::chrono::steady_clock::now() >= deadline) break;
      std::this_thread::sleep_for(1ms);
    }
  }
}

}  // namespace stretto::detail
