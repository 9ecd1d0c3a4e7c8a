// What an agent reads on its standard input. The input then stays open, and the agent exits when it
// ends. That works through ssh, srun and containers alike. One more byte before the end means that
// the job has succeeded.
#pragma once

#include <csignal>
#include <string>
#include <vector>

#include "stretto/launch/rendezvous/credentials.hpp"

namespace stretto::detail::inline launch {

/// Makes an agent kill its ranks and exit, at once and without telling the coordinator.
constexpr int eviction_signal = SIGHUP;

/// The agent of a detached job does not exit when its input ends.
struct Detachment {
  std::string job_name;
  Duration heartbeat_timeout{};
  /// Its standby listens only on the address that leads to the hub, and on this port if it is free.
  bool is_on_one_address = false;
  std::uint16_t port = 0;
};

struct AgentConfig {
  /// The hub's address is empty, until the agent has found it among `hub_addresses`.
  Credentials credentials;
  /// Where the hub may be found, the best first.
  std::vector<std::string> hub_addresses;
  /// The most ranks that the host may come to run.
  int slots = 1;
  bool is_only_host = true;
  /// Tells this job's snapshots from another's.
  std::uint64_t job = 0;
  std::optional<Detachment> detachment;
};

/// With no more addresses than this, an agent config fits any pipe, so that writing it never waits.
constexpr std::size_t max_hub_addresses = 64;

void write_agent_config(int descriptor, const AgentConfig& agent_config);
/// Throws UsageError if something else is there.
AgentConfig read_agent_config(int descriptor);

}  // namespace stretto::detail::inline launch
