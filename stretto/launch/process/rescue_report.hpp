// What an agent tells its launcher of a rescue. Their connection is gone by then, so it is a line
// on standard error, which ssh and srun both carry.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace stretto::detail::inline launch {

struct RescueReport {
  enum class Kind : std::uint8_t { begun, whole, part, failed };
  Kind kind = Kind::begun;
  std::int64_t step = 0;
  /// A path, or why it has failed.
  std::string text;

  /// With its newline.
  std::string line() const;
  /// Nothing for any other line.
  static std::optional<RescueReport> parse(std::string_view line);
};

}  // namespace stretto::detail::inline launch
