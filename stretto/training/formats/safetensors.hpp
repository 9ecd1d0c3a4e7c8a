// The safetensors format: eight bytes of length, a JSON header, then the tensors' bytes with no
// gap and nothing after them. A file that opens has been checked in all but its values.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/training/formats/files.hpp"
#include "stretto/training/formats/json.hpp"

namespace stretto::detail::inline training {

struct TensorLayout {
  std::string name;
  /// As the format spells it: "F32", "BF16" and so on.
  std::string dtype;
  std::vector<std::int64_t> shape;
};

/// Nothing if the dtype is unknown, an extent is negative, or the size overflows.
std::optional<std::uint64_t> tensor_bytes(const TensorLayout& layout);

constexpr std::size_t header_length_bytes = sizeof(std::uint64_t);

struct SafetensorsHeader {
  struct Entry {
    TensorLayout layout;
    /// Counted from the header's end.
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };
  /// In the file's order.
  std::vector<Entry> entries;
  std::optional<JsonObject> metadata;
};

// These two throw a UsageError that names the damage.

/// Where the tensors begin, given a file's first 64 bytes or all of them.
std::uint64_t header_end(std::string_view start, std::uint64_t file_bytes,
                         const std::filesystem::path& path);
/// `bytes` are all before header_end().
SafetensorsHeader parse_header(std::string_view bytes, std::uint64_t file_bytes,
                               const std::filesystem::path& path);
/// All that comes before these tensors in a file.
std::string format_header(const std::vector<TensorLayout>& tensors,
                          const std::map<std::string, std::string>& metadata = {});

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

}  // namespace stretto::detail::inline training
