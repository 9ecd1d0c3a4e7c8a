// The whole tensors that a set of shards holds between them, and the blocks that a reader needs
// for any slice of one. It reads no file, so it serves disk and memory, here and on other hosts.
#pragma once

#include <map>

#include "stretto/training/checkpoints/format/shard.hpp"

namespace stretto::detail::inline training {

/// The unit that is read at once, and that has a checksum of its own.
struct StoredBlock {
  std::size_t shard = 0;
  std::uint64_t offset_bytes = 0;
  std::uint64_t bytes = 0;
  std::uint64_t checksum = 0;
  Slice slice;
};

/// Receives some of a slice's bytes, with their offset within the slice.
using SliceSink = std::function<void(std::uint64_t offset_bytes, std::string_view bytes)>;

class Contents {
 public:
  /// Throws a UsageError unless the pieces make up whole tensors.
  explicit Contents(std::vector<ShardIndex> shards);

  /// Sorted by name.
  std::vector<TensorLayout> tensors() const;
  /// Null if there is none.
  const TensorLayout* find(const std::string& name) const;
  /// The blocks that hold some part of the slice.
  std::vector<StoredBlock> blocks_of(const std::string& name, const Slice& wanted) const;
  /// Gives `sink` the block's part of the slice. Throws a UsageError if its checksum is wrong.
  void unpack(const std::string& name, const StoredBlock& block, std::string_view bytes,
              const Slice& wanted, const SliceSink& sink) const;

 private:
  struct Tensor {
    TensorLayout layout;
    /// Each piece, with the index of its shard.
    std::vector<std::pair<std::size_t, StoredPiece>> pieces;
  };

  std::vector<std::string> shard_names_;
  std::map<std::string, Tensor> tensors_;
};

std::int64_t count_elements(const TensorLayout& layout);

}  // namespace stretto::detail::inline training
