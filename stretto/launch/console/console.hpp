// Where a launcher writes what its job prints. A passing line, such as a progress bar, is one that
// the next output overwrites.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "stretto/launch/console/events.hpp"
#include "stretto/runtime/future.hpp"

namespace stretto::detail::inline launch {

enum class Channel : std::uint8_t { out, err };

/// Writes happen in order, and never block the caller.
class Console {
 public:
  virtual ~Console() = default;

  virtual Future<> print(Channel channel, std::string text) = 0;
  virtual void log(Rank rank, std::string bytes) = 0;
  virtual void record(const JobEvent& /*event*/) {}
  /// Replaces the job's status.
  virtual void show_status(const std::string& /*text*/) {}
};

/// Output that may follow a passing line must start with this.
constexpr std::string_view erase_line = "\x1b[K";

/// Line wrapping is off for it, so that it takes one row at any width of the terminal.
inline std::string passing_line(std::string_view text) {
  return std::string(erase_line).append("\x1b[?7l").append(text).append("\x1b[?7h\r");
}

/// The output without its passing lines, as a log should keep it.
inline std::string lasting_text(std::string_view output) {
  std::string text;
  for (std::size_t start = 0; (start = output.find(erase_line)) != output.npos;) {
    text += output.substr(0, start);
    output.remove_prefix(start + erase_line.size());
    const std::size_t end = output.find_first_of("\r\n");
    if (end != output.npos && output[end] == '\r') output.remove_prefix(end + 1);
  }
  return text.append(output);
}

}  // namespace stretto::detail::inline launch
