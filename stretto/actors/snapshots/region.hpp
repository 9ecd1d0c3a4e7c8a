// A region is a piece of an agent's memory that holds a header and some files of one snapshot. Its
// writer may be killed at any instant, so one word of the header says whether the rest is valid,
// and that word is written last.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>

#include "stretto/runtime/buffer.hpp"

namespace stretto::detail::inline actors {

struct SnapshotInfo {
  /// Tells apart the snapshots of different sets of ranks.
  std::uint64_t series = 0;
  /// Rises with each snapshot of the job, and is never used twice.
  std::int64_t serial = 0;
  std::int64_t step = 0;
  /// The number of files in the whole snapshot.
  std::int64_t files = 0;
};

/// The sizes of a region's files, by their numbers.
using FileSizes = std::map<int, std::size_t>;

class Region {
 public:
  static std::size_t bytes_for(const FileSizes& sizes, std::string_view folder);

  explicit Region(Buffer memory) : memory_(std::move(memory)) {}

  std::size_t bytes() const { return memory_.bytes; }
  /// Nothing until seal() has been called.
  std::optional<SnapshotInfo> info() const;
  bool is_confirmed() const;
  /// Each file starts on a page boundary. Valid after arrange().
  std::map<int, Buffer> files() const;
  /// The folder that was given to Snapshots::use_folder. Valid after arrange().
  std::string_view folder() const;

  /// Marks the region as empty. A writer calls this and the next three functions in order.
  void clear();
  /// Lays out room for these files, which the caller then fills.
  void arrange(const FileSizes& sizes, std::string_view folder);
  /// Marks the files as completely written.
  void seal(const SnapshotInfo& info);
  /// Records that all other regions of the snapshot have been sealed too.
  void confirm();

 private:
  Buffer memory_;
};

}  // namespace stretto::detail::inline actors
