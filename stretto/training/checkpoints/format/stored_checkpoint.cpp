#include "stretto/training/checkpoints/format/stored_checkpoint.hpp"

#include "stretto/training/checkpoints/format/folder.hpp"

namespace stretto::detail::inline training {
namespace {

namespace fs = std::filesystem;

fs::path locate(const fs::path& place) {
  std::error_code error;
  if (!fs::is_directory(place, error)) {
    refuse(place, error ? error.message() : "is a file; give the checkpoint's folder");
  }
  if (is_taken(place / manifest_name) || is_taken(place / shard_name(0))) return place;
  for (const fs::path& folder : {place, place / "checkpoints"}) {
    const std::vector<std::int64_t> steps = list_checkpoints(folder);
    if (!steps.empty()) return checkpoint_path(folder, steps.front());
  }
  refuse(place, "is no checkpoint, and holds none");
}

std::vector<ShardFile> open_shards(const fs::path& checkpoint, const Manifest& manifest) {
  std::vector<ShardFile> files;
  for (const ShardDigest& digest : manifest.shards) {
    const fs::path path = checkpoint / shard_name(files.size());
    if (!is_taken(path)) refuse(path, "is missing; if another host saved it, copy it here");
    check_digest(files.emplace_back(ShardFile::on_disk(path)), digest);
  }
  return files;
}

std::vector<ShardIndex> read_indices(const std::vector<ShardFile>& files) {
  std::vector<ShardIndex> indices(files.size());
  std::ranges::transform(files, indices.begin(), read_shard_index);
  return indices;
}

}  // namespace

StoredCheckpoint::StoredCheckpoint(const fs::path& place)
    : path_(locate(place)),
      manifest_(read_manifest(path_)),
      files_(open_shards(path_, manifest_)),
      contents_(read_indices(files_)) {}

void StoredCheckpoint::read(const TensorLayout& tensor, const SliceSink& sink) const {
  const Slice whole = Slice::whole(count_elements(tensor));
  for (const StoredBlock& block : contents_.blocks_of(tensor.name, whole)) {
    contents_.unpack(tensor.name, block, files_[block.shard].read(block.offset_bytes, block.bytes),
                     whole, sink);
  }
}

std::string StoredCheckpoint::read(const TensorLayout& tensor) const {
  std::string all(*tensor_bytes(tensor), '\0');
  read(tensor, [&](std::uint64_t offset, std::string_view bytes) {
    bytes.copy(&all[offset], bytes.size());
  });
  return all;
}

}  // namespace stretto::detail::inline training
