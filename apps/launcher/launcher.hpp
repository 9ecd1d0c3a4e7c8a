// The two programs behind a job: the launcher, which is its coordinator, and a host's agent.
// Each takes over its process's signals, so call it from the only thread, and exit afterwards.
#pragma once

#include "apps/launcher/hostfile_watcher.hpp"
#include "stretto/actors/snapshots/rescue.hpp"
#include "stretto/launch/job.hpp"

namespace stretto::detail::inline apps {

/// Runs the job and prints any report. Returns the exit status, once no process of it is left.
/// `agent` is the command that calls run_agent(). An elastic job follows what `read_hosts` gives.
int run_job(Job job, const Command& agent, const ReadHosts& read_hosts = {});

/// Reads an AgentConfig from standard input, and serves the coordinator that it names.
int run_agent(const Rescue& rescue);

}  // namespace stretto::detail::inline apps
