// What the launch flags say of hosts, and what follows from that. Each function throws UsageError.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline apps {

struct HostFlags {
  std::string hostfile;
  std::string list;
  std::string include;
  std::string exclude;
  std::string remote_shell;
  std::string prefix;
  std::string address;
  int port = 0;
  std::optional<double> start_timeout_seconds;
};

/// The hosts that the flags name, else those of the Slurm allocation, else this host. Each has all
/// the slots that the job may use. `ranks` is -n, or 0.
std::vector<Host> choose_hosts(const HostFlags& flags, int ranks);

/// How this host reaches one that was chosen on the launcher's.
Host as_seen_from_here(Host host, const std::string& launchers_host);
LaunchOptions make_launch_options(const HostFlags& flags);

/// Gives ranks on other hosts this working folder, and the variables that they need from here.
void share_environment(Job& job);

}  // namespace stretto::detail::inline apps
