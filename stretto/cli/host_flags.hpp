// What the launch flags say of hosts, and what follows from that. Each function throws UsageError.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "stretto/actors/job.hpp"

namespace stretto::detail {

/// A flag that is given as nothing, as an unset variable leaves it, is not one that is absent.
struct HostFlags {
  std::optional<std::string> hostfile;
  std::optional<std::string> list;
  std::string include;
  std::string exclude;
  std::optional<std::string> remote_shell;
  std::optional<std::string> prefix;
  std::string address;
  int port = 0;
  std::optional<double> start_timeout_seconds;
};

/// Those of the flags, else of the Slurm allocation, else this one. 0 ranks fill every slot.
std::vector<Host> choose_hosts(const HostFlags& flags, int ranks);

Reach make_reach(const HostFlags& flags);

/// Gives ranks on other hosts this working folder, and the variables that they need from here.
void share_surroundings(Job& job);

}  // namespace stretto::detail
