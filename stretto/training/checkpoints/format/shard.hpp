// One rank's file of a checkpoint or a snapshot: safetensors, whose tensors are pieces of whole
// ones. Its header says where each piece lies, and has a checksum for each block of each piece, so
// that a reader can check just what it reads. docs/checkpoints.md describes the format.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/strategies/model/slice.hpp"
#include "stretto/training/formats/safetensors.hpp"

namespace stretto::detail::inline training {

/// The format version of both shards and manifests.
constexpr int checkpoint_version = 1;
constexpr std::uint64_t checksum_block_bytes = 1 << 20;

struct StoredPiece {
  TensorLayout whole;
  Slice slice;
  /// From the start of the file.
  std::uint64_t offset_bytes = 0;
  std::vector<std::uint64_t> checksums;

  std::uint64_t element_bytes() const { return *tensor_bytes({.dtype = whole.dtype}); }
  std::uint64_t bytes() const { return slice.count * element_bytes(); }
};

/// What a manifest records of a shard. The header has the checksums of the data, so this covers the
/// whole file.
struct ShardDigest {
  std::uint64_t bytes = 0;
  std::uint64_t header_checksum = 0;

  bool operator==(const ShardDigest&) const = default;
};

/// A shard to read from, on disk or in memory.
struct ShardFile {
  /// For messages.
  std::string name;
  std::uint64_t bytes = 0;
  std::function<std::string(std::uint64_t offset, std::size_t count)> read;

  static ShardFile on_disk(const std::filesystem::path& path);
};

struct ShardIndex {
  std::string name;
  std::vector<StoredPiece> pieces;
};

/// Throws a UsageError if it has no header.
ShardDigest shard_digest_of(const ShardFile& file);
/// Throws a UsageError if the file is not the one that has this digest.
void check_digest(const ShardFile& file, const ShardDigest& digest);
/// Throws a UsageError that names the damage.
ShardIndex read_shard_index(const ShardFile& file);

class ShardWriter {
 public:
  /// Gives a range of a piece's bytes, which must stay valid until its next call.
  using Source =
      std::function<std::string_view(std::size_t piece, std::uint64_t offset, std::size_t count)>;
  using Sink = std::function<void(std::uint64_t offset, std::string_view bytes)>;

  /// Only each piece's `whole` and `slice` need be set.
  explicit ShardWriter(std::vector<StoredPiece> pieces);

  std::uint64_t bytes() const { return bytes_; }
  const std::vector<StoredPiece>& pieces() const { return pieces_; }
  /// The header is written last, since it holds the checksums.
  ShardDigest write(const Source& source, const Sink& sink);

 private:
  std::string header() const;

  std::vector<StoredPiece> pieces_;
  std::uint64_t bytes_ = 0;
};

/// Sixteen hexadecimal digits for each.
std::string format_checksums(const std::vector<std::uint64_t>& checksums);
/// Throws a UsageError unless `object[key]` spells exactly `count` of them.
std::vector<std::uint64_t> parse_checksums(const JsonObject& object, const std::string& key,
                                           std::size_t count);
/// Throws a UsageError for a version that this release cannot read.
void check_version(const JsonObject& object);

}  // namespace stretto::detail::inline training
