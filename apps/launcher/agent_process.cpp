// An agent is two processes, so that whichever of them is killed, the other is there to adopt and
// kill what the ranks have started, and to rescue their snapshot. The child does the work, and the
// parent only supervises it. In a detached job both are below a third, the host's standby
// coordinator, and none of them ends with the command that started them.
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "apps/launcher/detached_job.hpp"
#include "apps/launcher/launcher.hpp"
#include "stretto/actors/agent/agent.hpp"
#include "stretto/actors/agent/local_machine.hpp"
#include "stretto/actors/failover/follower.hpp"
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

constexpr std::array requests{eviction_signal, SIGINT, SIGTERM, SIGUSR1};

std::vector<int> all_signals() {
  std::vector all(requests.begin(), requests.end());
  all.push_back(SIGCHLD);
  return all;
}

/// How the job has ended, as far as this host knows. A detached agent's child exits with it.
enum class Ending : std::uint8_t { unknown = 0, success = 10, failure = 11 };

// Passes signals on to the agent until it exits. Gives nothing if the eviction signal comes first,
// or the end of the standard input that it watches.
std::optional<Exit> wait_for(pid_t agent, const std::vector<int>& signals, bool watches_input) {
  AsioLoop loop;
  std::optional<Watched> input;
  const Scope scope(loop);
  if (watches_input) {
    input.emplace(loop,
                  Descriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "watch standard input"));
    input->readable().on_ready(scope.bind([&loop] { loop.stop(); }));
  }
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

/// Serves one coordinator, or with an `allegiance` that has a replica, tries to elect one.
Parting serve(const Credentials& credentials, RegionFiles& regions, Allegiance* allegiance) {
  AsioLoop loop;
  // The link closes last, so that a coordinator that has lost this agent finds the ranks gone.
  CuttableLink link(loop, make_spoke(loop, credentials.star, credentials.node),
                    credentials.star.link_timeout);
  LocalMachine machine(loop, credentials, regions, allegiance ? allegiance->standby_port : 0);
  System system(loop, &link, credentials.node, credentials.star.nodes);
  const Promise<Parting> parted;
  if (allegiance) {
    system.spawn<Follower>("follower", std::ref(*allegiance), std::ref(machine), parted);
  } else {
    system.spawn<Agent>(agent_name, std::ref(machine), credentials.beat_interval, parted);
  }
  system.spawn<FaultRelay>(fault_relay_name, [&link] { link.cut(); }, [] { std::raise(SIGKILL); });
  const TimePoint began = loop.now();
  const SignalWatch watch(loop, {requests.begin(), requests.end()}, [&](int number) {
    const bool has_coordinator =
        !allegiance || !allegiance->replica || allegiance->renewed_at > began;
    if (number == eviction_signal || !has_coordinator) return parted.fulfil(Parting::evicted);
    system.find<ToCoordinator>(coordinator_node, coordinator_name).send(Interrupt{number});
  });
  system.ended().on_ready([parted, ended = system.ended()] {
    if (ended.error()) parted.fail(ended.error());
  });
  parted.future().on_ready([&loop] { loop.stop(); });
  loop.run();
  return parted.future().get();
}

Ending serve_detached(Credentials credentials, RegionFiles& regions, const Detachment& detachment) {
  const DetachedJob job = DetachedJob::on_this_host(detachment.job_name);
  const auto note_hosts = [&job](const Replica& replica) {
    std::vector hosts{replica.seat};
    for (const Voter& voter : replica.voters) hosts.push_back(voter.host);
    job.note_hosts(decode_plan(replica.plan), hosts);
  };
  Allegiance allegiance{detachment.heartbeat_timeout, detachment.port, note_hosts};
  while (true) {
    const Parting parting = serve(credentials, regions, &allegiance);
    const auto standby = allegiance.next_standby(parting, std::chrono::steady_clock::now());
    if (!standby) break;
    credentials.star.hub = *standby;
  }
  if (!allegiance.final_status) return Ending::unknown;
  job.note_end(*allegiance.final_status);
  return allegiance.final_status == 0 ? Ending::success : Ending::failure;
}

// The launcher ends standard input when the job is over, after one more byte if it has succeeded.
// If the input stays open, the launcher has given up on this host or been cut off from it.
Ending read_ending() {
  constexpr int patience_ms = 1000;
  pollfd input{STDIN_FILENO, POLLIN};
  if (TEMP_FAILURE_RETRY(poll(&input, 1, patience_ms)) <= 0) return Ending::unknown;
  return read_up_to(STDIN_FILENO, 1).empty() ? Ending::failure : Ending::success;
}

/// Only a detached job's agent knows the `ending` by now.
void rescue_snapshots(const RegionFiles& regions, const AgentConfig& agent_config, Ending ending,
                      const Rescue& rescue) {
  using Kind = RescueReport::Kind;
  std::vector<HeldSnapshot> all = regions.newest(agent_config.job);
  std::erase_if(all, [&](const HeldSnapshot& held) {
    return agent_config.is_only_host && std::ssize(held.snapshot.here) < held.snapshot.files;
  });
  if (all.empty()) return;
  if (!agent_config.detachment) ending = read_ending();
  if (ending == Ending::success) return;
  const auto tell = [](const RescueReport& report) { write_all(STDERR_FILENO, report.line()); };
  tell({Kind::begun});
  for (const HeldSnapshot& held : all) {
    try {
      if (const std::optional<Rescued> rescued = rescue(held, ending == Ending::failure))
        tell({rescued->is_whole ? Kind::whole : Kind::part, held.snapshot.step, rescued->path});
    } catch (const std::runtime_error& error) {
      tell({Kind::failed, held.snapshot.step, error.what()});
    }
  }
}

pid_t fork_agent() {
  const pid_t child = fork();
  if (child < 0) throw Error("cannot start the agent: " + last_system_error());
  return child;
}

/// Both of its processes return their exit status.
int run_supervised(const AgentConfig& agent_config, const Rescue& rescue) {
  const std::optional<Detachment>& detachment = agent_config.detachment;
  RegionFiles regions(agent_config.slots);
  adopt_orphans();
  const pid_t supervisor = getpid();
  if (const pid_t agent = fork_agent(); agent > 0) {
    const Exit exit = wait_for(agent, all_signals(), !detachment).value_or(Exit{});
    kill_descendants();
    const auto ending = static_cast<Ending>(exit.status);
    const bool is_known = ending == Ending::success || ending == Ending::failure;
    rescue_snapshots(regions, agent_config, is_known ? ending : Ending::unknown, rescue);
    return exit.status != 0 || exit.signal != 0 ? 1 : 0;
  }
  prctl(PR_SET_PDEATHSIG, eviction_signal);
  if (getppid() != supervisor) return 1;
  Ending ending = Ending::unknown;
  if (detachment) {
    ending = serve_detached(agent_config.credentials, regions, *detachment);
  } else {
    serve(find_coordinator(agent_config), regions, nullptr);
  }
  if (getppid() != supervisor) rescue_snapshots(regions, agent_config, ending, rescue);
  return static_cast<int>(ending);
}

// The launcher has the job's port on its own host.
Descriptor listen_as_standby(const Detachment& detachment, const Endpoint& hub) {
  const std::string address =
      detachment.is_on_one_address ? address_towards(hub.address) : any_address();
  try {
    return listen_on({address, detachment.port});
  } catch (const Error&) {
    return listen_on({address});
  }
}

// The eviction signal stays blocked in the standby, which gets it when its launcher dies.
int run_detached(AgentConfig agent_config, const Rescue& rescue) {
  Detachment& detachment = agent_config.detachment.value();
  agent_config.credentials = find_coordinator(agent_config);
  Descriptor listener = listen_as_standby(detachment, agent_config.credentials.star.hub);
  detachment.port = port_of(listener.number());
  const Descriptor presence = DetachedJob::on_this_host(detachment.job_name).mark_agent();
  const pid_t supervisor = fork_agent();
  if (supervisor == 0) {
    listener = {};
    return run_supervised(agent_config, rescue);
  }
  stand_by(agent_config, listener, supervisor);
  return agent_gone_status;
}

}  // namespace

int run_agent(const Rescue& rescue) {
  const AgentConfig agent_config = read_agent_config(STDIN_FILENO);
  // Standard error may have no reader left.
  std::signal(SIGPIPE, SIG_IGN);
  block_signals(all_signals());
  return agent_config.detachment ? run_detached(agent_config, rescue)
                                 : run_supervised(agent_config, rescue);
}

}  // namespace stretto::detail::inline apps
