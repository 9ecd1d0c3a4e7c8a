// A folder of checkpoints, as one file system has it. `step-N` appears by a rename, with its
// manifest already in it. Until then it is `.step-N.partial`, which no reader looks at.
#pragma once

#include <chrono>

#include "stretto/training/checkpoints/format/manifest.hpp"

namespace stretto::detail::inline training {

/// The steps of its checkpoints, newest first. None if the folder is not there.
std::vector<std::int64_t> list_checkpoints(const std::filesystem::path& folder);
std::filesystem::path checkpoint_path(const std::filesystem::path& folder, std::int64_t step);
std::filesystem::path staging_path(const std::filesystem::path& folder, std::int64_t step);
/// A temporary name for one file. The next FolderLock removes any such file that is left.
std::filesystem::path draft_path(const std::filesystem::path& folder, std::uint32_t number);
/// Removes the shards and the manifest from a checkpoint's folder, and the folder too if it is then
/// empty.
void remove_saved_files(const std::filesystem::path& checkpoint);

bool has_lock_file(const std::filesystem::path& folder);
/// Takes a shared lock, which keeps every FolderLock out until the result is dropped. Null if a job
/// holds the folder for longer than `timeout`.
std::shared_ptr<void> share_folder(const std::filesystem::path& folder,
                                   std::chrono::seconds timeout);
/// Throws a UsageError if a living job holds the folder. It writes nothing.
void expect_unlocked(const std::filesystem::path& folder);

/// Creates a folder if need be, and keeps other callers out until the result is dropped. It covers
/// the gaps between a job's restarts, in which no rank has a FolderLock. Throws a UsageError.
std::shared_ptr<void> reserve_folder(const std::filesystem::path& folder);

struct Retention {
  int newest = 1;
  /// The newest checkpoint before this step is kept too.
  std::int64_t one_before = 0;
};

/// The exclusive right to change the folder. The kernel releases it when the process ends, however
/// that happens.
class FolderLock {
 public:
  /// Clears away what a killed job left half done. Throws a UsageError if another job holds the
  /// folder for longer than `timeout`.
  FolderLock(std::filesystem::path folder, std::chrono::seconds timeout);

  /// Makes the staged checkpoint visible. The shards that this file system is to hold must have
  /// been synced.
  void publish(const Manifest& manifest) const;
  void abandon(std::int64_t step) const;
  /// Removes old checkpoints. Files that others have put into one stay, in `step-N.pruned`.
  void prune(Retention kept) const;
  /// Adds `suffix` to the names of the checkpoints after `step`. They are then never loaded or
  /// removed.
  void set_aside_after(std::int64_t step, std::string_view suffix = ".unusable") const;

 private:
  std::filesystem::path folder_;
  std::shared_ptr<void> lock_;
};

}  // namespace stretto::detail::inline training
