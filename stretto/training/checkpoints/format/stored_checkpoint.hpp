// A checkpoint on this host's disk, read by one process with no LibTorch.
#pragma once

#include "stretto/training/checkpoints/format/contents.hpp"
#include "stretto/training/checkpoints/format/manifest.hpp"

namespace stretto::detail::inline training {

/// Every call throws a UsageError that names the damage that it meets.
class StoredCheckpoint {
 public:
  /// `place` is a checkpoint, a folder of checkpoints, or a run's folder. Of several checkpoints,
  /// the newest is taken. Only the headers are read.
  explicit StoredCheckpoint(const std::filesystem::path& place);

  const std::filesystem::path& path() const { return path_; }
  const Manifest& manifest() const { return manifest_; }
  const Contents& contents() const { return contents_; }

  void read(const TensorLayout& tensor, const SliceSink& sink) const;
  std::string read(const TensorLayout& tensor) const;

 private:
  std::filesystem::path path_;
  Manifest manifest_;
  std::vector<ShardFile> files_;
  Contents contents_;
};

}  // namespace stretto::detail::inline training
