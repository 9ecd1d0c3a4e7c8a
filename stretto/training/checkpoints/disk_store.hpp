// A job's folder of checkpoints, which each host may or may not share with others. Every rank
// writes its own shard, and on each file system one rank holds the FolderClaim. Every call is
// collective.
#pragma once

#include "stretto/training/checkpoints/folder.hpp"
#include "stretto/training/checkpoints/image.hpp"
#include "stretto/training/checkpoints/loading.hpp"

namespace stretto::detail {

class DiskStore {
 public:
  /// Throws a UsageError if the folder cannot be written, or another job has it.
  DiskStore(const World& world, std::filesystem::path folder, int keep);

  std::filesystem::path path_of(std::int64_t step) const { return checkpoint_path(folder_, step); }
  /// Those that some host has, newest first.
  std::vector<std::int64_t> steps() const;
  /// As load_state.
  std::optional<std::string> load(std::int64_t step, const SavedState& state) const;
  void set_aside_after(std::int64_t step) const;
  /// For any thread, beside the program's own collectives. Returns why it failed, alike on every
  /// rank. Older checkpoints go only once this one is whole on every host.
  std::optional<std::string> save(Image& image) const;

 private:
  struct Outcome;
  std::vector<Outcome> on_every_rank(const std::function<ShardSeal()>& work) const;
  bool is_first_on_its_file_system() const;

  World world_;
  std::filesystem::path folder_;
  int keep_;
  std::optional<FolderClaim> claim_;
};

}  // namespace stretto::detail
