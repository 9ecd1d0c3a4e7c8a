#include "stretto/actors/process/carriers.hpp"

#include <cerrno>
#include <thread>

#include <unistd.h>

#include "stretto/actors/process/children.hpp"
#include "stretto/actors/process/launcher.hpp"

namespace stretto::detail {
using namespace control;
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

}  // namespace

Carriers::~Carriers() {
  for (Carrier& carrier : carriers_) carrier.input = {};
  signal(SIGCONT);
  wait_for_all(dismissal_grace);
  signal(dismissal_signal);
  wait_for_all(signal_grace);
  signal(SIGKILL);
  wait_for_all(dismissal_grace);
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
    relay(carrier);  // Its last words come before the news.
    coordinator_.send(AgentExited{carrier.host, ended->exit});
  }
}

Future<> Carriers::listen(Carrier& carrier) {
  while (true) {
    const ssize_t got = relay(carrier);
    if (got == 0 || (got < 0 && errno != EAGAIN)) co_return;
    co_await (got > 0 ? scope_.sleep(relay_pause) : carrier.errors.readable());
  }
}

ssize_t Carriers::relay(Carrier& carrier) {
  std::string piece(piece_bytes, '\0');
  const ssize_t got = read(carrier.errors.number(), piece.data(), piece.size());
  if (got > 0) coordinator_.send(AgentSaid{carrier.host, piece.substr(0, got)});
  return got;
}

// To its whole group, as a remote shell may be a script.
void Carriers::signal(int number) {
  for (const Carrier& carrier : carriers_) {
    if (carrier.process != 0) kill(-carrier.process, number);
  }
}

void Carriers::wait_for_all(Duration patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (Carrier& carrier : carriers_) {
    while (carrier.process != 0) {
      if (reap(carrier.process)) {
        carrier.process = 0;
      } else if (std::chrono::steady_clock::now() < deadline) {
        std::this_thread::sleep_for(1ms);
      } else {
        break;
      }
    }
  }
}

}  // namespace stretto::detail
