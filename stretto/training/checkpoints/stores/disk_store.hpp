// A job's folder of checkpoints, which each host may or may not share with others. Every rank
// writes its own shard, and on each file system one rank holds the FolderLock. Every call is
// collective.
#pragma once

#include "stretto/training/checkpoints/format/folder.hpp"
#include "stretto/training/checkpoints/stores/loading.hpp"
#include "stretto/training/checkpoints/stores/staged_shard.hpp"

namespace stretto::detail::inline training {

class DiskStore {
 public:
  /// Throws a UsageError if the folder cannot be written, or another job has it. It publishes
  /// a snapshot that the hosts have rescued in parts.
  DiskStore(const World& world, const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path path_of(std::int64_t step) const { return checkpoint_path(folder_, step); }
  /// The steps of the checkpoints that any host has, newest first.
  std::vector<std::int64_t> steps() const;
  /// As load_state.
  std::optional<std::string> load(std::int64_t step, const SavedState& state) const;
  /// These two forward to the FolderLock, on a rank that holds one. They are not collective.
  void set_aside_after(std::int64_t step, std::string_view suffix) const;
  void prune(Retention kept) const;
  /// Any thread may call it, while the program runs its own collectives. Returns why it failed, the
  /// same on every rank. Old checkpoints are pruned once this one is whole on every host.
  std::optional<FileError> save(Retention kept, StagedShard& staged_shard) const;

 private:
  struct Outcome;
  std::vector<Outcome> on_every_rank(const std::function<ShardDigest()>& work) const;
  bool is_first_on_its_file_system() const;
  void publish_rescued_parts() const;

  World world_;
  std::filesystem::path folder_;
  std::optional<FolderLock> lock_;
};

}  // namespace stretto::detail::inline training
