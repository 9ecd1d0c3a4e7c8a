// An agent's report of a rescue, in which it saves a snapshot from memory to disk as a job fails.
// Its connection to the launcher is gone by then, so the report is a line on standard error, which
// ssh and srun both forward.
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
  /// The checkpoint's path, or why the rescue has failed.
  std::string text;

  /// The line includes its newline.
  std::string line() const;
  /// Gives nothing for a line that is no report.
  static std::optional<RescueReport> parse(std::string_view line);
};

}  // namespace stretto::detail::inline launch
