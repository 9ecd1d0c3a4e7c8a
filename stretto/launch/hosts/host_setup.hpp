// Settles, from what each agent has found on its host, which network and which GPUs its ranks use.
// No name is ever resolved: a host's interface is the one by which it reached the coordinator.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline launch {

constexpr const char* devices_variable = "CUDA_VISIBLE_DEVICES";
constexpr const char* grace_variable = "UCX_MEM_BISTRO_GRACE_DURATION";
constexpr const char* nccl_interface_variable = "NCCL_SOCKET_IFNAME";
/// An agent reports the values that these variables have on its host.
constexpr std::array host_variables{devices_variable, "GLOO_SOCKET_IFNAME", grace_variable};

/// What an agent has found on its host.
struct HostFacts {
  int cores = 1;
  /// The two ends of its route to the coordinator. They are equal on the coordinator's own host.
  std::string address;
  std::string hub_address;
  /// The name of each network interface, by its address.
  std::map<std::string, std::string> interfaces;
  std::uint16_t free_port = 0;
  /// The host_variables that are set there.
  std::map<std::string, std::string> variables;
  /// In a detached job, where its standby coordinator listens.
  std::uint16_t standby_port = 0;

  bool is_apart() const { return address != hub_address; }
};

/// The address at which the other hosts reach that one.
std::string address_among(const HostFacts& host, const std::vector<HostFacts>& all);

struct HostSetup {
  /// Empty in a job on one host.
  std::string interface;
  /// The job's command, with this host's variables.
  Command command;
};

/// `facts` has an entry for each of the job's hosts. Throws UsageError if one lacks GPUs.
std::vector<HostSetup> set_up_hosts(const Job& job, const std::vector<HostFacts>& facts);

/// What CUDA_VISIBLE_DEVICES becomes on a host that has these variables of its own. An empty
/// optional means that it stays unset. Throws UsageError if it names too few GPUs.
std::optional<std::string> choose_devices(const Job& job, const Host& host,
                                          const std::map<std::string, std::string>& own);

/// The GPUs that a value of CUDA_VISIBLE_DEVICES names.
std::vector<std::string> device_entries(std::string_view value);

}  // namespace stretto::detail::inline launch
