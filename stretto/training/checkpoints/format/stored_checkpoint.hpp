// A checkpoint on this host's disk, read by one process with no LibTorch.
#pragma once

#include "stretto/training/checkpoints/format/contents.hpp"
#include "stretto/training/checkpoints/format/manifest.hpp"

namespace stretto::detail::inline training {

/// Every call throws a UsageError that names the damage that it meets.
class StoredCheckpoint {
 public:
  /// A checkpoint, or else the newest in a folder of them or in a run's folder. Reads the headers.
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
