// The file that makes a folder a checkpoint. It is written after every shard, and has each one's
// size and checksum.
#pragma once

#include "stretto/training/checkpoints/format/shard.hpp"

namespace stretto::detail::inline training {

constexpr const char* manifest_name = "manifest.json";

struct Manifest {
  std::int64_t step = 0;
  /// Indexed by the rank that wrote the shard.
  std::vector<ShardDigest> shards;
};

std::string shard_name(std::size_t index);
std::string format_manifest(const Manifest& manifest);
/// Throws a UsageError that names the damage.
Manifest parse_manifest(std::string_view text, const std::filesystem::path& origin);
Manifest read_manifest(const std::filesystem::path& checkpoint);

}  // namespace stretto::detail::inline training
