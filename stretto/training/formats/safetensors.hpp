// The safetensors format: eight bytes of length, a JSON header, then the tensors' bytes with no
// gap and nothing after them. A file that opens has been checked in all but its values.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail {

struct TensorLayout {
  std::string name;
  /// As the format spells it: "F32", "BF16" and so on.
  std::string dtype;
  std::vector<std::int64_t> shape;
};

struct StoredTensor {
  TensorLayout layout;
  /// Row-major, little-endian, and not always aligned. They lie in `file`.
  std::string_view bytes;
  MappedFile file;
  std::filesystem::path path;
};

/// By name.
using StoredTensors = std::map<std::string, StoredTensor>;

/// Reads the header alone. Throws a UsageError that names the damage.
StoredTensors read_safetensors(const std::filesystem::path& path);

/// Writes a new file one tensor at a time, so that only one need be in memory.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, const std::vector<TensorLayout>& tensors);

  /// The bytes of the next tensor, in the order given.
  void append(std::string_view bytes);
  /// After the last tensor. Syncs the file.
  void finish();

 private:
  NewFile file_;
  std::vector<std::uint64_t> sizes_;
  std::size_t appended_ = 0;
};

}  // namespace stretto::detail
