// Turns a snapshot into a checkpoint after its ranks have gone. Each host's agent writes the shards
// that it holds to a hidden folder. On a shared file system the last to finish publishes it.
// Otherwise the next job does, once it has seen that its hosts have every shard between them.
#pragma once

#include <map>

#include "stretto/actors/snapshots/rescue.hpp"
#include "stretto/training/checkpoints/format/manifest.hpp"

namespace stretto::detail::inline training {

/// The Rescue that the `stretto` command gives its agents.
std::optional<Rescued> rescue_snapshot(const HeldSnapshot& held, bool is_job_over);

/// What one file system has of a snapshot that is not published yet.
struct RescuedShards {
  /// The name of its hidden folder.
  std::string name;
  std::int64_t step = 0;
  /// The number of shards in the whole snapshot.
  int count = 0;
  std::map<int, ShardDigest> digests;

  bool is_whole() const { return std::ssize(digests) == count; }
};

std::vector<RescuedShards> list_rescued(const std::filesystem::path& folder);
/// `whole` has the digests from all hosts. It does nothing on a file system that has none of the
/// shards.
void publish_rescued(const std::filesystem::path& folder, const RescuedShards& whole);
void remove_rescued_up_to(const std::filesystem::path& folder, std::int64_t step);

}  // namespace stretto::detail::inline training
