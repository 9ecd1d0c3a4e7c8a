// An agent is two processes, so that whichever of them is killed, the other is there to adopt and
// kill what the ranks have started. The child does the work; the parent, its warden, only waits.
#include <sys/prctl.h>
#include <unistd.h>

#include "stretto/actors/agent.hpp"
#include "stretto/actors/process/children.hpp"
#include "stretto/actors/process/launcher.hpp"
#include "stretto/actors/process/local_machine.hpp"
#include "stretto/runtime/system.hpp"

namespace stretto::detail {
using namespace control;
namespace {

int guard(pid_t agent, const sigset_t& signals) {
  std::optional<Exit> exit;
  for (int number = 0; !exit && sigwait(&signals, &number) == 0 && number != dismissal_signal;) {
    if (number != SIGCHLD) kill(agent, number);
    if (const std::optional<Reaped> ended = reap(agent)) exit = ended->exit;
  }
  kill_descendants();
  return exit && (exit->status != 0 || exit->signal != 0) ? 1 : 0;
}

int serve(const Ticket& ticket, const std::vector<int>& signals) {
  AsioLoop loop;
  // It closes last, so that a coordinator that has lost this agent finds the ranks gone.
  const auto spoke = make_spoke(loop, ticket.star, ticket.node);
  LocalMachine machine(loop, ticket);
  System system(loop, spoke.get(), ticket.node, ticket.star.nodes);

  const Promise<> dismissed;
  system.spawn<Agent>(agent_name, std::ref(machine), ticket.beat_interval, dismissed);
  const SignalWatch watch(loop, signals, [&](int number) {
    if (number == dismissal_signal) {
      dismissed.fulfil();
    } else {
      system.find<ToCoordinator>(coordinator_node, coordinator_name).send(Interrupt{number});
    }
  });
  system.ended().on_ready([dismissed, ended = system.ended()] {
    if (ended.error()) dismissed.fail(ended.error());
  });
  dismissed.future().on_ready([&loop] { loop.stop(); });
  loop.run();
  dismissed.future().get();
  return 0;
}

}  // namespace

int run_agent() {
  const Ticket ticket = read_ticket(STDIN_FILENO);
  const std::vector<int> requests{dismissal_signal, SIGINT, SIGTERM};
  std::vector<int> all = requests;
  all.push_back(SIGCHLD);
  const sigset_t blocked = block_signals(all);

  adopt_orphans();
  const pid_t warden = getpid();
  const pid_t agent = fork();
  if (agent < 0) throw Error("cannot start the agent: " + last_system_error());
  if (agent > 0) return guard(agent, blocked);
  prctl(PR_SET_PDEATHSIG, dismissal_signal);
  return getppid() == warden ? serve(ticket, requests) : 1;
}

}  // namespace stretto::detail
