// NumPy's .npy format, as far as it holds a row of integers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string_view>

namespace stretto::detail::inline training {

/// Integers of one width, side by side in memory that someone else owns.
struct IntegerArray {
  std::string_view bytes;
  std::size_t element_bytes = 1;
  bool is_signed = false;
  bool big_endian = false;

  std::int64_t size() const { return static_cast<std::int64_t>(bytes.size() / element_bytes); }
  std::int64_t operator[](std::int64_t index) const;
};

bool is_npy(std::string_view file);

/// Throws a UsageError that names `origin` for damage, and for any array but a row of integers.
IntegerArray parse_npy(std::string_view file, const std::filesystem::path& origin);

}  // namespace stretto::detail::inline training
