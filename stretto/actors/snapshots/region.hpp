// What a region holds: a label, then some files of one snapshot. Its writer may be killed at any
// instant, so one word says whether the rest means anything, and that word is written last.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>

#include "stretto/runtime/buffer.hpp"

namespace stretto::detail::inline actors {

struct Label {
  /// Tells apart the snapshots of different sets of ranks.
  std::uint64_t series = 0;
  /// Rises with each snapshot of the job, and is never used twice.
  std::int64_t serial = 0;
  std::int64_t step = 0;
  /// In the whole snapshot.
  std::int64_t files = 0;
};

/// The sizes of a region's files, by their numbers.
using FileSizes = std::map<int, std::size_t>;

class Region {
 public:
  static std::size_t bytes_for(const FileSizes& sizes, std::string_view folder);

  explicit Region(Buffer memory) : memory_(std::move(memory)) {}

  std::size_t bytes() const { return memory_.bytes; }
  /// Nothing unless it is sealed.
  std::optional<Label> label() const;
  bool is_confirmed() const;
  /// Each starts on a page. Valid once arranged.
  std::map<int, Buffer> files() const;
  /// As Snapshots::use_folder. Valid once arranged.
  std::string_view folder() const;

  /// These come in this order. First it holds nothing,
  void clear();
  /// then room for these files,
  void arrange(const FileSizes& sizes, std::string_view folder);
  /// then the files,
  void seal(const Label& label);
  /// and at last the knowledge that all other regions of the snapshot were sealed too.
  void confirm();

 private:
  Buffer memory_;
};

}  // namespace stretto::detail::inline actors
