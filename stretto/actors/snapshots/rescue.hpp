// When a job ends badly, what is left of each host's agent writes the newest snapshot to disk. The
// agent knows its files only as bytes, so the program that runs it supplies the writing.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "stretto/actors/snapshots.hpp"

namespace stretto::detail::inline actors {

/// One host's part of a snapshot.
struct HeldSnapshot {
  Snapshot snapshot;
  /// Where its ranks keep their checkpoints.
  std::string folder;
  /// Identifies the snapshot. It is the same on every host, and unique across jobs.
  std::uint64_t id = 0;
};

struct Rescued {
  std::string path;
  /// If not, the next job puts it together with the parts that other hosts have written.
  bool is_whole = false;
};

/// Writes the snapshot to disk, or returns nothing if that is not needed. Unless `is_job_over`, the
/// job may be going on without this host. It may throw.
using Rescue = std::function<std::optional<Rescued>(const HeldSnapshot& held, bool is_job_over)>;

}  // namespace stretto::detail::inline actors
