// The places that a job's state is saved to, and the search for the newest that is whole. Every
// call is collective.
#pragma once

#include "stretto/training/checkpoints/stores/disk_store.hpp"
#include "stretto/training/checkpoints/stores/memory_store.hpp"

namespace stretto::detail::inline training {

struct Loaded {
  std::int64_t step = 0;
  /// A checkpoint's path, or "memory".
  std::string source;
  bool is_on_disk = false;
  /// What is wrong with each newer one.
  std::vector<std::string> problems;
};

struct Stores {
  /// `turn` tells the snapshots of checkpointers without a folder apart.
  Stores(const World& world, const CheckpointOptions& options, int turn = 0);

  /// Nothing if nothing is saved. Throws a UsageError if nothing that is saved
  /// can be used.
  std::optional<Loaded> load_newest(const SavedState& state, std::int64_t up_to = INT64_MAX) const;
  /// All that could be loaded, unless they are damaged.
  std::vector<std::int64_t> steps() const;

  /// Without restarts, snapshots are only for a rescue.
  bool recovers_from_memory = false;
  /// Unless the job keeps no snapshots, or nothing would ever read one.
  std::optional<MemoryStore> memory;
  /// Unless there is no folder.
  std::optional<DiskStore> disk;
};

}  // namespace stretto::detail::inline training
