// The programs behind a job: the launcher, which is its first coordinator, a host's agent, and in a
// detached job each host's standby coordinator. Each takes over its process's signals, so call it
// from the only thread.
#pragma once

#include <functional>
#include <optional>

#include "apps/launcher/host_flags.hpp"
#include "stretto/actors/snapshots/rescue.hpp"
#include "stretto/launch/job.hpp"
#include "stretto/launch/rendezvous/agent_config.hpp"

namespace stretto::detail::inline apps {

/// All that a coordinator needs beside the job's state.
struct JobPlan {
  Job job;
  /// The command that calls run_agent().
  Command agent;
  /// Those of an elastic job that follows a hostfile.
  std::optional<HostFlags> followed;
  /// These are filled in at the launch.
  std::string launchers_host;
  std::uint64_t id = 0;
  std::string name;
};

/// That of a Replica.
JobPlan decode_plan(const std::string& bytes);

/// Runs the job and prints any report. Returns the exit status, once no process of it is left. For
/// a detached job, the calling process exits once the ranks have been started.
int run_job(JobPlan plan);

/// Reads an AgentConfig from standard input, and serves the coordinator that it names.
int run_agent(const Rescue& rescue);

/// Waits for the votes of a detached job's agents, and coordinates the job if it gets them. Returns
/// once `agent`, a child of this process, has exited, and this process does not coordinate.
void stand_by(const AgentConfig& agent_config, const Descriptor& listener, pid_t agent);

}  // namespace stretto::detail::inline apps
