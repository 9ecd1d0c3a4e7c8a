#include "apps/launcher/launcher.hpp"

#include <random>

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include "stretto/actors/coordinator/managed_coordinator.hpp"
#include "stretto/launch/console/stdio_console.hpp"
#include "stretto/launch/hosts/host_command.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/hosts/selection.hpp"
#include "stretto/launch/process/agent_processes.hpp"
#include "stretto/launch/process/children.hpp"
#include "stretto/launch/process/signals.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/transports/tcp/interfaces.hpp"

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

}  // namespace

int run_job(Job job, const Command& agent_command, const ReadHosts& read_hosts) {
  fill_closed_streams();
  const int hosts = std::max(static_cast<int>(job.pool().size()), job.most_ranks);
  const int ranks = std::max(count_ranks(job.hosts), job.most_ranks);
  allow_enough_files(hosts, ranks);
  std::vector<int> signals = stop_signals();
  signals.push_back(SIGCHLD);
  block_signals(signals);
  // A log that has reached `ulimit -f` is no reason to end a job.
  std::signal(SIGXFSZ, SIG_IGN);

  AsioLoop loop;
  HubSocket hub_socket = open_hub_socket(job);
  StdioConsole console(job.log_folder, ranks, job.events_file, job.status_file);
  const Star star{.hub = {.port = port_of(hub_socket.listener.number())},
                  .secret = make_secret(),
                  .nodes = max_nodes,
                  .link_timeout = job.heartbeat_timeout + link_margin,
                  .max_live_nodes = 1 + hosts + ranks};
  const auto hub = make_hub(loop, star, std::move(hub_socket.listener));
  System system(loop, hub.get(), coordinator_node, star.nodes);

  const auto coordinator = system.find<ToCoordinator>(coordinator_node, coordinator_name);
  AgentProcesses agents(
      loop,
      {[&](int host, std::string bytes) { coordinator.send(AgentStderr{host, std::move(bytes)}); },
       [&](int host, Exit exit) { coordinator.send(AgentExited{host, exit}); }});
  std::random_device random;
  const std::uint64_t id = std::uint64_t{random()} << 32 | random();
  const auto start_agent = [&](int agent, const Host& host) {
    // An elastic job may yet give the host more slots, or be given more hosts.
    const int slots = std::clamp(job.most_ranks, host.ranks, max_ranks_per_host);
    const Credentials credentials{star, RankMap::node_of_agent(agent),
                                  beat_interval(job.heartbeat_timeout)};
    agents.start(agent, {command_on(host, job.launch_options, agent_command.arguments)},
                 {credentials, hub_socket.addresses, slots, hosts == 1 && !job.is_elastic(), id});
  };
  const Promise<JobResult> done;
  system.spawn<ManagedCoordinator>(coordinator_name, job, std::ref(console), done, start_agent);
  if (read_hosts) system.spawn<HostfileWatcher>("hostfile watcher", read_hosts, job.pool());
  system.ended().on_ready([done, ended = system.ended()] {
    if (ended.error()) done.fail(ended.error());
  });
  done.future().on_ready([&loop] { loop.stop(); });
  {
    // After this block, Ctrl-C stays pending, which is how the wait for the agents notices it.
    const SignalWatch watch(loop, signals, [&](int number) {
      if (number == SIGCHLD) return agents.collect();
      coordinator.send(Interrupt{number});
    });
    loop.run();
  }
  const int status = done.future().get().status;
  report_rescue(job, agents.shut_down(status == 0, job.stall_timeout));
  return status;
}

}  // namespace stretto::detail::inline apps
