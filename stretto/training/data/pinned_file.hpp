// A file of data as a run found it at its start: where its tokens lie, how many there are, and a
// fingerprint of them. The run reads those bytes and no others, so the file may grow. Whenever the
// file has been written to, the fingerprint is checked again.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "stretto/training/data/jsonl.hpp"
#include "stretto/training/data/tokens.hpp"

namespace stretto::detail::inline training {

/// It is stored in checkpoints, by the names of its fields.
struct PinnedFile {
  std::string path;
  std::uint64_t offset_bytes = 0;
  std::uint64_t bytes = 0;
  /// As IntegerArray has them.
  std::uint64_t element_bytes = 1;
  bool is_signed = false;
  bool big_endian = false;
  /// As Tokens has them.
  bool are_bytes = false;
  bool is_jsonl = false;
  std::int64_t tokens = 0;
  /// The fingerprint covers this many of the bytes, in evenly spread pieces: at least 16 KiB, or
  /// all of a smaller file.
  std::uint64_t probed_bytes = 0;
  std::uint64_t fingerprint = 0;

  bool operator==(const PinnedFile&) const = default;
};

/// Throws a UsageError, also if text is mixed with tokens. `remarks` gains what the user may not
/// expect of these files.
std::vector<PinnedFile> pin_files(const std::vector<std::filesystem::path>& paths,
                                  DataFormat format, std::vector<std::string>& remarks);

/// It holds no descriptor and no mapping, so there may be any number. One thread at a time.
class PinnedReader {
 public:
  explicit PinnedReader(PinnedFile file) : file_(std::move(file)) {}
  /// Reads from text that is in memory.
  PinnedReader(std::string name, std::string text);

  const PinnedFile& file() const { return file_; }

  // Both throw a UsageError that names the file, if it has gone or its pinned bytes have changed.

  void verify();
  /// The bytes of those tokens.
  std::string read(std::int64_t first, std::int64_t count);

 private:
  std::string read_unchecked(std::int64_t first, std::int64_t count);

  PinnedFile file_;
  std::optional<std::string> text_;
  /// The file's inode, size and times when it was last verified.
  std::optional<std::array<std::int64_t, 6>> verified_;
  /// A file that only grows is not checked again before this time.
  std::chrono::steady_clock::time_point next_check_;
  std::optional<JsonlIndex> index_;
};

}  // namespace stretto::detail::inline training
