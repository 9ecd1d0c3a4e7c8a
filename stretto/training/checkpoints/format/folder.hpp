// A folder of checkpoints, as one file system has it. `step-N` appears by a rename, with its
// manifest already in it. Until then it is `.step-N.partial`, which no reader looks at.
#pragma once

#include <chrono>

#include "stretto/training/checkpoints/format/manifest.hpp"

namespace stretto::detail::inline training {

/// With those above it. Throws a UsageError.
void make_folder(const std::filesystem::path& folder);

/// Newest first. None if the folder is not there.
std::vector<std::int64_t> list_checkpoints(const std::filesystem::path& folder);
std::filesystem::path checkpoint_path(const std::filesystem::path& folder, std::int64_t step);
std::filesystem::path staging_path(const std::filesystem::path& folder, std::int64_t step);
/// For one file, which no claim's holder leaves lying.
std::filesystem::path draft_path(const std::filesystem::path& folder, std::uint32_t number);
/// Removes the shards and the manifest from a checkpoint's folder, and that if it has nothing else.
void remove_saved_files(const std::filesystem::path& checkpoint);

bool has_been_claimed(const std::filesystem::path& folder);
/// Keeps claims out, but not other callers, until the result is dropped. Null if a job holds the
/// folder for longer than `patience`.
std::shared_ptr<void> share_folder(const std::filesystem::path& folder,
                                   std::chrono::seconds patience);
/// Throws a UsageError if a living job holds the folder. It writes nothing.
void expect_unclaimed(const std::filesystem::path& folder);

/// Creates a folder if need be, and keeps other callers out until the result is dropped. It covers
/// the gaps between a job's restarts, in which no rank has a claim. Throws a UsageError.
std::shared_ptr<void> reserve_folder(const std::filesystem::path& folder);

struct Retention {
  int newest = 1;
  /// The newest before this step stays too.
  std::int64_t one_before = 0;
};

/// The right to change the folder. The system takes it back when its process ends, however it does.
class FolderClaim {
 public:
  /// Clears away what a killed job left half done. Throws a UsageError if another job holds the
  /// folder for longer than `patience`.
  FolderClaim(std::filesystem::path folder, std::chrono::seconds patience);

  /// The shards that this file system is to hold must be synced.
  void publish(const Manifest& manifest) const;
  void abandon(std::int64_t step) const;
  /// Files that others have put into an older one stay, in `step-N.pruned`.
  void prune(Retention kept) const;
  /// Adds `suffix` to the names of those after `step`. Nothing ever removes them then.
  void set_aside_after(std::int64_t step, std::string_view suffix = ".unusable") const;

 private:
  std::filesystem::path folder_;
  std::shared_ptr<void> lock_;
};

}  // namespace stretto::detail::inline training
