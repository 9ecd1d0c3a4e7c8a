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

  /// The newest complete snapshot that is not of a later step.
  std::optional<Snapshot> recover_up_to(std::int64_t step) const;
  /// As load_state.
  std::optional<std::string> load(const Snapshot& snapshot, const SavedState& state) const;
  /// Any thread may call it, while the program runs its own collectives. Returns why it failed, the
  /// same on every rank.
  std::optional<FileError> save(StagedShard& staged_shard);
  void forget_after(std::int64_t step) const;

 private:
  template <class Call>
  auto on_loop(Call call) const;
  void pin(const Buffer& file);

  World world_;
  std::shared_ptr<Snapshots> snapshots_;
  /// The page-locked memory of this rank's last files, oldest first. It is kept because pinning
  /// takes longer than a copy does.
  std::deque<Buffer> pinned_;
};

}  // namespace stretto::detail::inline training
