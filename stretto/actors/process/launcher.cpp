#include "stretto/actors/process/launcher.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/actors/coordinator.hpp"
#include "stretto/actors/hosts/host_command.hpp"
#include "stretto/actors/hosts/selection.hpp"
#include "stretto/actors/process/carriers.hpp"
#include "stretto/actors/process/children.hpp"
#include "stretto/actors/process/resources.hpp"
#include "stretto/actors/process/signals.hpp"
#include "stretto/actors/process/stdio_console.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/transports/tcp/interfaces.hpp"

namespace stretto::detail {
using namespace control;
namespace {

// A host that is cut off gives up only after the coordinator has given up on it.
constexpr Duration link_margin = std::chrono::seconds(2);

// The coordinator's port, and the addresses at which agents may find it.
struct Door {
  Descriptor listener;
  std::vector<std::string> addresses;
};

Door open_door(const Job& job) try {
  const Reach& reach = job.reach;
  if (!reach.address.empty()) return {listen_on({reach.address, reach.port}), {reach.address}};
  if (job.is_local()) return {listen_on({loopback_address, reach.port}), {loopback_address}};
  Door door{listen_on({any_address(), reach.port})};
  for (const Interface& interface : list_interfaces()) door.addresses.push_back(interface.address);
  door.addresses.resize(std::min(door.addresses.size(), max_hub_addresses));
  return door;
} catch (const Error& error) {
  throw UsageError(fmt::format("{}; see --address and --port", error.what()));
}

// A node may have a stranger beside it at the door, a rank has a log, and a host two pipes.
void allow_enough_files(int hosts, int ranks) {
  constexpr int others = 128;
  allow_open_files((2 * (1 + hosts + ranks)) + ranks + (2 * hosts) + others);
}

// Otherwise a socket would take the number of a closed stream, and get what is printed.
void fill_closed_streams() {
  for (Descriptor null = open_null(); null.number() <= STDERR_FILENO; null = open_null()) {
    null.release();
  }
}

}  // namespace

int run_job(Job job, const Command& agent_command) {
  fill_closed_streams();
  const int hosts = static_cast<int>(job.pool().size());
  const int ranks = count_ranks(job.hosts);
  allow_enough_files(hosts, ranks);
  std::vector<int> signals = stop_signals();
  signals.push_back(SIGCHLD);
  block_signals(signals);

  AsioLoop loop;
  Door door = open_door(job);
  StdioConsole console(job.log_folder, ranks, job.events_file);
  const Star star{.hub = {.port = port_of(door.listener.number())},
                  .secret = make_secret(),
                  .nodes = max_nodes,
                  .link_timeout = job.heartbeat_timeout + link_margin,
                  .crowd = 1 + hosts + ranks};
  const auto hub = make_hub(loop, star, std::move(door.listener));
  System system(loop, hub.get(), coordinator_node, star.nodes);

  Carriers carriers(loop, system.find<ToCoordinator>(coordinator_node, coordinator_name));
  const auto summon = [&](int agent) {
    const Ticket ticket{star, Roster::node_of_agent(agent), beat_interval(job.heartbeat_timeout)};
    carriers.start(agent, {command_on(job.pool()[agent], job.reach, agent_command.arguments)},
                   {ticket, door.addresses});
  };
  const Promise<JobResult> done;
  const auto coordinator =
      system.spawn<Coordinator>(coordinator_name, job, std::ref(console), done, summon);
  const SignalWatch watch(loop, signals, [&](int number) {
    if (number == SIGCHLD) return carriers.collect();
    coordinator.send(Interrupt{number});
  });
  system.ended().on_ready([done, ended = system.ended()] {
    if (ended.error()) done.fail(ended.error());
  });
  done.future().on_ready([&loop] { loop.stop(); });
  loop.run();
  return done.future().get().status;
}

}  // namespace stretto::detail
