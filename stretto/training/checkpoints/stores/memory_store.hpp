// A job's snapshots: shards in the format of a checkpoint's, kept in memory that outlives the
// ranks. Every call is collective.
#pragma once

#include <deque>

#include "stretto/actors/snapshots.hpp"
#include "stretto/training/checkpoints/stores/loading.hpp"
#include "stretto/training/checkpoints/stores/staged_shard.hpp"

namespace stretto::detail::inline training {

class MemoryStore {
 public:
  /// If the job ends badly, its agents write the newest to `folder`, if that is an absolute path.
  MemoryStore(World world, std::shared_ptr<Snapshots> snapshots, const std::string& folder);

  /// The newest that is whole, and of no later step.
  std::optional<Snapshot> recover_up_to(std::int64_t step) const;
  /// As load_state.
  std::optional<std::string> load(const Snapshot& snapshot, const SavedState& state) const;
  /// For any thread, beside the program's own collectives. Returns why it failed, on every rank.
  std::optional<FileError> save(StagedShard& image);
  void forget_after(std::int64_t step) const;

 private:
  template <class Call>
  auto on_loop(Call call) const;
  void pin(const Buffer& file);

  World world_;
  std::shared_ptr<Snapshots> snapshots_;
  /// The pages of this rank's last files, oldest first. Pinning takes longer than a copy does.
  std::deque<Buffer> pinned_;
};

}  // namespace stretto::detail::inline training
