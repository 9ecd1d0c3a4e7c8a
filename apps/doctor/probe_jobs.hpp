// Runs jobs side by side, each under a launcher of its own, so that a host that is down hides
// nothing about the others. Up to 128 run at a time, or only one if --port fixes the launcher's
// port.
#pragma once

#include <string>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline apps {

struct ProbeJob {
  /// The ranks' standard output, tagged.
  std::string output;
  /// The launcher's report and what the ranks said beside it. Empty if the job ended well.
  std::string failure;
};

struct Interrupted {
  int signal = 0;
};

/// Call it from the only thread; it takes over the process's signals. If one asks it to stop, it
/// ends the jobs and throws Interrupted. Throws UsageError if the fault is the launcher's own.
std::vector<ProbeJob> run_probe_jobs(const std::vector<Job>& jobs);

}  // namespace stretto::detail::inline apps
