// Loads saved state on any layout. A rank reads only the blocks that hold its slices: by itself
// from the shards that it can see, and from the others through a rank that can.
#pragma once

#include "stretto/training/checkpoints/stores/saved_state.hpp"

namespace stretto::detail::inline training {

/// A checkpoint or a snapshot, as this rank sees it.
struct ShardSet {
  std::string name;
  int count = 0;
  std::vector<int> here;
  /// Opens one of the shards in `here`. Throws a UsageError.
  std::function<ShardFile(int shard)> open;
};

/// Every rank calls it. If shards are missing or damaged, it returns the problem on all ranks, and
/// the engines hold a mix of old and loaded state until another load succeeds. Throws a UsageError
/// if the shards do not fit this program.
std::optional<std::string> load_state(const World& world, const ShardSet& shards,
                                      const SavedState& state);

}  // namespace stretto::detail::inline training
