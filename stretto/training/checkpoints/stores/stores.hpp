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
  /// What is wrong with each newer save that was passed over.
  std::vector<std::string> problems;
};

struct Stores {
  /// `ordinal` tells apart the snapshots of checkpointers that have no folder.
  Stores(const World& world, const CheckpointOptions& options, int ordinal = 0);

  /// Loads the newest usable save, and returns nothing if there is no save at all. Throws a
  /// UsageError if there are saves and none can be used.
  std::optional<Loaded> load_newest(const SavedState& state, std::int64_t up_to = INT64_MAX) const;
  /// The steps that could be loaded, unless they are damaged.
  std::vector<std::int64_t> steps() const;

  /// False in a job without restarts, whose snapshots serve only to be written to disk after a
  /// failure.
  bool recovers_from_memory = false;
  /// Empty if the job keeps no snapshots, or nothing would ever read one.
  std::optional<MemoryStore> memory;
  /// Empty if there is no folder.
  std::optional<DiskStore> disk;
};

}  // namespace stretto::detail::inline training
