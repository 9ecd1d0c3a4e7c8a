#include "apps/launcher/launcher.hpp"

#include <random>

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include "apps/launcher/detached_job.hpp"
#include "apps/launcher/hostfile_watcher.hpp"
#include "stretto/actors/coordinator/managed_coordinator.hpp"
#include "stretto/actors/failover/candidate.hpp"
#include "stretto/launch/console/stdio_console.hpp"
#include "stretto/launch/hosts/host_command.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/hosts/selection.hpp"
#include "stretto/launch/process/agent_processes.hpp"
#include "stretto/launch/process/children.hpp"
#include "stretto/launch/process/signals.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/transports/tcp/interfaces.hpp"

template <>
struct stretto::wire::Codec<std::filesystem::path> {
  static void write(Writer& out, const std::filesystem::path& path) { out.write(path.native()); }
  static std::filesystem::path read(Reader& in) { return in.read<std::string>(); }
};

namespace stretto::detail::inline apps {
using namespace control;
namespace {

// A host that is cut off gives up only after the coordinator has given up on it.
constexpr Duration link_margin = std::chrono::seconds(2);

// The coordinator's port, and the addresses at which agents may find it.
struct HubSocket {
  Descriptor listener;
  std::vector<std::string> addresses;
};

HubSocket open_hub_socket(const Job& job) try {
  const LaunchOptions& launch_options = job.launch_options;
  if (!launch_options.address.empty())
    return {listen_on({launch_options.address, launch_options.port}), {launch_options.address}};
  if (job.is_local())
    return {listen_on({loopback_address, launch_options.port}), {loopback_address}};
  HubSocket hub_socket{listen_on({any_address(), launch_options.port})};
  for (const Interface& interface : list_interfaces())
    hub_socket.addresses.push_back(interface.address);
  hub_socket.addresses.resize(std::min(hub_socket.addresses.size(), max_hub_addresses));
  return hub_socket;
} catch (const Error& error) {
  throw UsageError(fmt::format("{}; see --address and --port", error.what()));
}

// Each node has a connection, and perhaps a second that is not authenticated yet. Each rank has a
// log, and each host two pipes.
void allow_enough_files(int hosts, int ranks) {
  constexpr int others = 128;
  allow_open_files((2 * (1 + hosts + ranks)) + ranks + (2 * hosts) + others);
}

// Opens /dev/null for each closed standard stream. Otherwise a socket would take its number, and
// receive what is printed.
void fill_closed_streams() {
  for (Descriptor null = open_null(); null.number() <= STDERR_FILENO; null = open_null()) {
    null.release();
  }
}

// Writes directly, since the loop has stopped. It drops the line rather than wait for a
// reader that has stalled.
void write_unless_stalled(int descriptor, const std::string& line) {
  pollfd output{descriptor, POLLOUT};
  if (poll(&output, 1, 0) > 0) write_all(descriptor, line);
}

// Hosts that share a file system each write a part, and the last of them makes it whole.
void report_rescue(const Job& job, const std::vector<RescueReport>& reports) {
  using Kind = RescueReport::Kind;
  const bool is_whole = std::ranges::count(reports, Kind::whole, &RescueReport::kind) > 0;
  std::set<std::string> lines;
  for (const auto& [kind, step, text] : reports) {
    if (kind == Kind::part && is_whole) continue;
    const std::string line =
        kind == Kind::failed  ? fmt::format("step {} could not be saved: {}", step, text)
        : kind == Kind::whole ? fmt::format("saved step {} from memory to {:?}", step, text)
                              : fmt::format("saved step {} from memory, a part on each host", step);
    if (!lines.insert(line).second) continue;
    const bool is_progress = job.built_in && kind != Kind::failed;
    write_unless_stalled(is_progress ? STDOUT_FILENO : STDERR_FILENO,
                         fmt::format("{}{}\n", is_progress ? "" : "stretto: ", line));
    if (kind == Kind::whole && !job.events_file.empty())
      append_to(job.events_file, save_event(step, text).line);
  }
}

/// A coordinator's end of the control network.
struct Hub {
  Hub(const Star& star, Descriptor listener)
      : star(star), transport(make_hub(loop, star, std::move(listener))) {}

  AsioLoop loop;
  Star star;
  std::unique_ptr<Transport> transport;
  System system{loop, transport.get(), coordinator_node, star.nodes};
};

int most_hosts(const Job& job) {
  return std::max(static_cast<int>(job.pool().size()), job.most_ranks);
}

int most_ranks(const Job& job) { return std::max(count_ranks(job.hosts), job.most_ranks); }

AgentConfig config_for(const JobPlan& plan, const Hub& hub, std::vector<std::string> addresses,
                       int agent, const Host& host) {
  const Job& job = plan.job;
  AgentConfig agent_config{
      .credentials = {hub.star, RankMap::node_of_agent(agent),
                      beat_interval(job.heartbeat_timeout)},
      .hub_addresses = std::move(addresses),
      // An elastic job may yet give the host more slots, or be given more hosts.
      .slots = std::clamp(job.most_ranks, host.ranks, max_ranks_per_host),
      .is_only_host = most_hosts(job) == 1 && !job.is_elastic(),
      .job = plan.id};
  if (!job.is_detached) return agent_config;
  agent_config.detachment = {plan.name, job.heartbeat_timeout,
                             job.is_local() || !job.launch_options.address.empty(),
                             job.launch_options.port};
  return agent_config;
}

/// Runs a ManagedCoordinator to its end. `addresses` are where agents may find the hub, and
/// `signals` must be blocked. Gives the job's status, or nothing if it may go on under another.
std::optional<int> coordinate(Hub& hub, const JobPlan& plan,
                              const std::vector<std::string>& addresses,
                              const std::vector<int>& signals,
                              const std::filesystem::path& status_file,
                              ManagedCoordinator::Tenure tenure) {
  const Job& job = plan.job;
  System& system = hub.system;
  allow_enough_files(most_hosts(job), most_ranks(job));
  // A log that has reached `ulimit -f` is no reason to end a job.
  std::signal(SIGXFSZ, SIG_IGN);
  StdioConsole console(job.log_folder, most_ranks(job), job.events_file, status_file);
  const auto coordinator = system.find<ToCoordinator>(coordinator_node, coordinator_name);
  AgentProcesses agents(
      hub.loop,
      {[&](int host, std::string bytes) { coordinator.send(AgentStderr{host, std::move(bytes)}); },
       [&](int host, Exit exit) { coordinator.send(AgentExited{host, exit}); }});
  const auto start_agent = [&](int agent, const Host& host) {
    const Host there = as_seen_from_here(host, plan.launchers_host);
    agents.start(agent, {command_on(there, job.launch_options, plan.agent.arguments)},
                 config_for(plan, hub, addresses, agent, host));
  };
  const Promise<JobResult> done;
  system.spawn<ManagedCoordinator>(coordinator_name, job, std::ref(console), done, start_agent,
                                   std::move(tenure));
  if (plan.followed) system.spawn<HostfileWatcher>("hostfile watcher", *plan.followed, job.pool());
  system.ended().on_ready([done, ended = system.ended()] {
    if (ended.error()) done.fail(ended.error());
  });
  done.future().on_ready([&loop = hub.loop] { loop.stop(); });
  {
    // After this block, Ctrl-C stays pending, which is how the wait for the agents notices it.
    const SignalWatch watch(hub.loop, signals, [&](int number) {
      if (number == SIGCHLD) return agents.collect();
      coordinator.send(Interrupt{number});
    });
    hub.loop.run_again();  // After an election, if there was one.
  }
  const JobResult result = done.future().get();
  if (result.is_deposed) {
    agents.abandon();
    return std::nullopt;
  }
  report_rescue(job, agents.shut_down(result.status == 0, job.stall_timeout));
  return result.status;
}

std::optional<int> launch(const JobPlan& plan, const std::filesystem::path& status_file) {
  const Job& job = plan.job;
  fill_closed_streams();
  std::vector<int> signals = stop_signals();
  signals.push_back(SIGCHLD);
  block_signals(signals);
  HubSocket hub_socket = open_hub_socket(job);
  const Star star{.hub = {.port = port_of(hub_socket.listener.number())},
                  .secret = make_secret(),
                  .nodes = max_nodes,
                  .link_timeout = job.heartbeat_timeout + link_margin,
                  .max_live_nodes = 1 + most_hosts(job) + most_ranks(job)};
  Hub hub(star, std::move(hub_socket.listener));
  return coordinate(hub, plan, hub_socket.addresses, signals, status_file,
                    {{.plan = wire::encode(plan).bytes}, {.name = plan.launchers_host}});
}

/// Nothing if the election has failed, or the agent has exited. Other signals go to the agent.
std::optional<Replica> await_election(Hub& hub, const std::vector<int>& signals, pid_t agent,
                                      ReplicaVersion& seen) {
  const Promise<std::optional<Replica>> outcome;
  hub.system.spawn<Candidate>(candidate_name, outcome, std::ref(seen));
  outcome.future().on_ready([&loop = hub.loop] { loop.stop(); });
  const SignalWatch watch(hub.loop, signals, [&](int number) {
    if (!is_running(agent)) return outcome.fulfil(std::nullopt);
    if (number != SIGCHLD) kill(agent, number);
  });
  hub.loop.run();
  return outcome.future().get();
}

void take_over(Hub& hub, Replica mandate, int agent, const std::vector<int>& signals) {
  const JobPlan plan = decode_plan(mandate.plan);
  // Its own agent may be one that the job has given up on.
  const Voter* const own = mandate.find(agent);
  if (!own) return;
  const std::vector addresses{own->standby.address};
  Host seat = own->host;
  if (seat.name == "localhost") seat.name = plan.launchers_host;
  const DetachedJob job = DetachedJob::on_this_host(plan.name);
  job.coordinate([&] {
    const std::string& folder = plan.job.command.folder;
    if (!folder.empty()) std::filesystem::current_path(folder);
    return coordinate(hub, plan, addresses, signals, job.status_file(),
                      {std::move(mandate), std::move(seat)});
  });
}

}  // namespace

JobPlan decode_plan(const std::string& bytes) { return wire::decode<JobPlan>({.bytes = bytes}); }

int run_job(JobPlan plan) {
  std::random_device random;
  plan.id = std::uint64_t{random()} << 32 | random();
  plan.launchers_host = host_name();
  if (!plan.job.is_detached) return launch(plan, {}).value();
  return DetachedJob::start([&](const DetachedJob& job) {
    plan.name = job.name();
    job.note_hosts(plan, plan.job.pool());
    return launch(plan, job.status_file());
  });
}

void stand_by(const AgentConfig& agent_config, const Descriptor& listener, pid_t agent) {
  const std::vector signals{SIGINT, SIGTERM, SIGUSR1, SIGCHLD};
  Star star = agent_config.credentials.star;
  star.hub = {.port = port_of(listener.number())};
  ReplicaVersion seen;
  while (is_running(agent)) {
    Hub hub(star, {fcntl(listener.number(), F_DUPFD_CLOEXEC, 0), "listen for the job's agents"});
    if (std::optional<Replica> mandate = await_election(hub, signals, agent, seen)) {
      take_over(hub, std::move(*mandate), RankMap::agent_at(agent_config.credentials.node),
                signals);
    }
  }
}

}  // namespace stretto::detail::inline apps
