// Finds the host that coordinates a detached job now, by asking the job's hosts through its remote
// shell. So only the job's owner gets an answer, and the job's secret need be in no file.
#pragma once

#include <optional>
#include <string>

#include "apps/launcher/detached_job.hpp"

namespace stretto::detail::inline apps {

/// What one host knows of a job.
struct Sighting {
  /// Each tells more than those before it.
  enum class Kind : std::uint8_t { nothing, agent, heard_of_end, coordinator, saw_end };

  static Sighting here(const DetachedJob& job);
  /// What `stretto status --probe` prints.
  std::string line() const;
  /// That host has the job's latest output and status.
  bool is_at_source() const { return kind >= Kind::coordinator; }

  Kind kind = Kind::nothing;
  /// The job's exit status, once it has ended.
  std::optional<int> status;
  /// Nothing for this host.
  std::optional<Host> host;
};

/// The best that this host or another knows. It takes some seconds if hosts do not answer.
Sighting search_for(const DetachedJob& job);

/// Runs `stretto COMMAND --here JOB` on that host, with this process's output. Returns when it
/// ends, or the host answers no more.
void forward(const DetachedJob& job, const Host& host, const std::string& command);

}  // namespace stretto::detail::inline apps
