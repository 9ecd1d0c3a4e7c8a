// Host names as people and schedulers write them. A name that is accepted has no character that is
// special to a shell or to ssh. Each function throws UsageError with the cause alone, and its
// caller adds the file and line.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stretto::detail::inline launch {

/// Cuts at each separator that is outside brackets, and trims the pieces.
std::vector<std::string_view> split_list(std::string_view text, char separator);

/// `what` completes "... is not a whole number from 1 to 4".
int parse_number(std::string_view text, int least, int most, std::string_view what);

struct HostAndSuffix {
  std::string_view pattern;
  /// What follows the colon, with the colon. Empty if there is none.
  std::string_view suffix;
};

/// Takes "a:4" apart. An IPv6 address needs brackets to have a suffix.
HostAndSuffix split_suffix(std::string_view text);

/// A name, an IP address, or a Slurm pattern such as "gpu[01-04,07]". It refuses a pattern of more
/// than max_hosts names without expanding it.
std::vector<std::string> expand_names(std::string_view pattern);

}  // namespace stretto::detail::inline launch
