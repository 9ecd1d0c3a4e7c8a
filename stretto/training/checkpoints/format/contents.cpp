#include "stretto/training/checkpoints/format/contents.hpp"

#include <fmt/ranges.h>

#include "stretto/runtime/support/hash.hpp"

namespace stretto::detail::inline training {

std::int64_t count_elements(const TensorLayout& layout) {
  return static_cast<std::int64_t>(*tensor_bytes({.dtype = "U8", .shape = layout.shape}));
}

Contents::Contents(std::vector<ShardIndex> shards) {
  for (ShardIndex& shard : shards) {
    for (StoredPiece& piece : shard.pieces) {
      const TensorLayout& whole = piece.whole;
      Tensor& tensor = tensors_.try_emplace(whole.name, Tensor{whole}).first->second;
      if (std::tie(tensor.layout.dtype, tensor.layout.shape) !=
          std::tie(whole.dtype, whole.shape)) {
        refuse(shard.name,
               fmt::format("{:?} has another shape or type here than in other shards", whole.name));
      }
      tensor.pieces.emplace_back(shard_names_.size(), std::move(piece));
    }
    shard_names_.push_back(std::move(shard.name));
  }
  for (const auto& [name, tensor] : tensors_) {
    std::int64_t stored = 0;
    for (const auto& [shard, piece] : tensor.pieces) stored += piece.slice.count;
    if (stored == count_elements(tensor.layout)) continue;
    refuse(shard_names_[tensor.pieces.front().first],
           fmt::format("{:?} has the shape {}, and all shards hold {} elements of it", name,
                       tensor.layout.shape, stored));
  }
}

std::vector<TensorLayout> Contents::tensors() const {
  std::vector<TensorLayout> all;
  all.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) all.push_back(tensor.layout);
  return all;
}

const TensorLayout* Contents::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second.layout;
}

std::vector<StoredBlock> Contents::blocks_of(const std::string& name, const Slice& wanted) const {
  std::vector<StoredBlock> blocks;
  for (const auto& [shard, piece] : tensors_.at(name).pieces) {
    const std::uint64_t element = piece.element_bytes();
    const auto each = static_cast<std::int64_t>(checksum_block_bytes / element);
    std::int64_t next = 0;
    for_each_overlap(
        piece.slice, wanted, [&](std::int64_t begin, std::int64_t /*to*/, std::int64_t count) {
          for (next = std::max(next, begin / each); next * each < begin + count; ++next) {
            const Slice slice =
                piece.slice.part(next * each, std::min(each, piece.slice.count - (next * each)));
            blocks.push_back({shard, piece.offset_bytes + (next * checksum_block_bytes),
                              slice.count * element, piece.checksums[next], slice});
          }
        });
  }
  return blocks;
}

void Contents::unpack(const std::string& name, const StoredBlock& block, std::string_view bytes,
                      const Slice& wanted, const SliceSink& sink) const {
  if (hash_bytes(bytes) != block.checksum) {
    refuse(shard_names_[block.shard],
           fmt::format("is damaged: bytes {} to {}, of {:?}, do not match their checksum",
                       block.offset_bytes, block.offset_bytes + block.bytes - 1, name));
  }
  const std::uint64_t element = block.bytes / block.slice.count;
  for_each_overlap(block.slice, wanted,
                   [&](std::int64_t from, std::int64_t to, std::int64_t count) {
                     sink(to * element, bytes.substr(from * element, count * element));
                   });
}

}  // namespace stretto::detail::inline training
