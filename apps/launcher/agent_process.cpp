// An agent is two processes, so that whichever of them is killed, the other is there to adopt and
// kill what the ranks have started, and to rescue their snapshot. The child does the work, and the
// parent only supervises it.
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "apps/launcher/launcher.hpp"
#include "stretto/actors/agent/agent.hpp"
#include "stretto/actors/agent/local_machine.hpp"
#include "stretto/actors/faults/cuttable_link.hpp"
#include "stretto/actors/faults/relay.hpp"
#include "stretto/launch/process/children.hpp"
#include "stretto/launch/process/rescue_report.hpp"
#include "stretto/launch/process/signals.hpp"
#include "stretto/launch/rendezvous/agent_config.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/transports/tcp/find_hub.hpp"

namespace stretto::detail::inline apps {
using namespace control;
namespace {

// Passes signals on to the agent until it exits. Gives nothing if standard input ends or the
// eviction signal comes first.
std::optional<Exit> wait_for(pid_t agent, const std::vector<int>& signals) {
  AsioLoop loop;
  Watched input(loop, {fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "watch standard input"});
  const Scope scope(loop);
  input.readable().on_ready(scope.bind([&loop] { loop.stop(); }));
  std::optional<Exit> exit;
  const SignalWatch watch(loop, signals, [&](int number) {
    if (number == eviction_signal) return loop.stop();
    if (number != SIGCHLD) kill(agent, number);
    if (const std::optional<Reaped> ended = reap(agent)) exit = ended->exit;
    if (exit) loop.stop();
  });
  loop.run();
  return exit;
}

int supervise(pid_t agent, const std::vector<int>& signals) {
  const std::optional<Exit> exit = wait_for(agent, signals);
  kill_descendants();
  return exit && (exit->status != 0 || exit->signal != 0) ? 1 : 0;
}

// Tries first the address that ssh came from, since that is on the network that the user has named.
Credentials find_coordinator(AgentConfig agent_config) {
  const char* connection = std::getenv("SSH_CONNECTION");
  const std::string_view words = connection != nullptr ? connection : "";
  std::ranges::stable_partition(agent_config.hub_addresses, [&](const std::string& address) {
    return address == words.substr(0, words.find(' '));
  });
  agent_config.credentials.star.hub.address =
      find_hub(agent_config.credentials.star, agent_config.hub_addresses);
  return agent_config.credentials;
}

int serve(const Credentials& credentials, const std::vector<int>& signals, RegionFiles& regions) {
  AsioLoop loop;
  // The link closes last, so that a coordinator that has lost this agent finds the ranks gone.
  CuttableLink link(loop, make_spoke(loop, credentials.star, credentials.node),
                    credentials.star.link_timeout);
  LocalMachine machine(loop, credentials, regions);
  System system(loop, &link, credentials.node, credentials.star.nodes);

  const Promise<> evicted;
  system.spawn<Agent>(agent_name, std::ref(machine), credentials.beat_interval, evicted);
  system.spawn<FaultRelay>(fault_relay_name, [&link] { link.cut(); }, [] { std::raise(SIGKILL); });
  const SignalWatch watch(loop, signals, [&](int number) {
    if (number == eviction_signal) {
      evicted.fulfil();
    } else {
      system.find<ToCoordinator>(coordinator_node, coordinator_name).send(Interrupt{number});
    }
  });
  system.ended().on_ready([evicted, ended = system.ended()] {
    if (ended.error()) evicted.fail(ended.error());
  });
  evicted.future().on_ready([&loop] { loop.stop(); });
  loop.run();
  evicted.future().get();
  return 0;
}

// The launcher ends standard input when the job is over, after one more byte if it has succeeded.
// If the input stays open, the launcher has given up on this host or been cut off from it.
void rescue_snapshots(const RegionFiles& regions, const AgentConfig& agent_config,
                      const Rescue& rescue) {
  using Kind = RescueReport::Kind;
  constexpr int patience_ms = 1000;
  std::vector<HeldSnapshot> all = regions.newest(agent_config.job);
  std::erase_if(all, [&](const HeldSnapshot& held) {
    return agent_config.is_only_host && std::ssize(held.snapshot.here) < held.snapshot.files;
  });
  if (all.empty()) return;
  pollfd input{STDIN_FILENO, POLLIN};
  const bool is_job_over = TEMP_FAILURE_RETRY(poll(&input, 1, patience_ms)) > 0;
  if (is_job_over && !read_up_to(STDIN_FILENO, 1).empty()) return;

  const auto tell = [](const RescueReport& report) { write_all(STDERR_FILENO, report.line()); };
  tell({Kind::begun});
  for (const HeldSnapshot& held : all) {
    try {
      if (const std::optional<Rescued> rescued = rescue(held, is_job_over))
        tell({rescued->is_whole ? Kind::whole : Kind::part, held.snapshot.step, rescued->path});
    } catch (const std::runtime_error& error) {
      tell({Kind::failed, held.snapshot.step, error.what()});
    }
  }
}

}  // namespace

int run_agent(const Rescue& rescue) {
  const AgentConfig agent_config = read_agent_config(STDIN_FILENO);
  // Standard error may have no reader left.
  std::signal(SIGPIPE, SIG_IGN);
  RegionFiles regions(agent_config.slots);
  const std::vector<int> requests{eviction_signal, SIGINT, SIGTERM, SIGUSR1};
  std::vector<int> all = requests;
  all.push_back(SIGCHLD);
  block_signals(all);

  adopt_orphans();
  const pid_t supervisor = getpid();
  const pid_t agent = fork();
  if (agent < 0) throw Error("cannot start the agent: " + last_system_error());
  if (agent > 0) {
    const int status = supervise(agent, all);
    rescue_snapshots(regions, agent_config, rescue);
    return status;
  }
  prctl(PR_SET_PDEATHSIG, eviction_signal);
  if (getppid() != supervisor) return 1;
  const int status = serve(find_coordinator(agent_config), requests, regions);
  if (getppid() != supervisor) rescue_snapshots(regions, agent_config, rescue);
  return status;
}

}  // namespace stretto::detail::inline apps
