#include "stretto/launch/hosts/host_names.hpp"

#include <algorithm>
#include <charconv>

#include <arpa/inet.h>
#include <fmt/format.h>

#include "stretto/launch/job.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline launch {
namespace {

constexpr std::size_t npos = std::string_view::npos;
constexpr std::size_t max_name_bytes = 253;
constexpr int max_in_range = 999'999'999;

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

bool is_plain(std::string_view text) {
  return std::ranges::all_of(text, [](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           (letter >= '0' && letter <= '9') || letter == '-' || letter == '.' || letter == '_';
  });
}

std::string parse_ipv6(std::string_view text) {
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  const std::size_t zone = std::min(text.find('%'), text.size());
  const std::string address(text.substr(0, zone));
  in6_addr parsed{};
  if (text.size() > max_name_bytes || address.find('\0') != npos ||
      inet_pton(AF_INET6, address.c_str(), &parsed) != 1 ||
      !is_plain(text.substr(std::min(zone + 1, text.size())))) {
    throw UsageError("neither HOST:SLOTS nor an IPv6 address");
  }
  return std::string(text);
}

// "01-04,07". A range is padded to the width of its lower bound.
std::vector<std::string> expand_ranges(std::string_view ranges, std::size_t most) {
  std::vector<std::string> numbers;
  for (const std::string_view range : split_list(ranges, ',')) {
    const std::string_view low = range.substr(0, range.find('-'));
    const std::string_view high = low == range ? low : range.substr(low.size() + 1);
    const int first = parse_number(low, 0, max_in_range, "the start of a range");
    const int last = parse_number(high, first, max_in_range, "the end of a range");
    if (numbers.size() + (last - first) >= most) {
      throw UsageError(fmt::format("more than {} hosts, which is the limit", max_hosts));
    }
    for (int number = first; number <= last; ++number) {
      numbers.push_back(fmt::format("{:0{}}", number, std::min(low.size(), max_name_bytes + 1)));
    }
  }
  return numbers;
}

std::vector<std::string> each_with_each(const std::vector<std::string>& heads,
                                        const std::vector<std::string>& tails) {
  std::vector<std::string> names;
  for (const std::string& head : heads) {
    for (const std::string& tail : tails) {
      if (head.size() + tail.size() > max_name_bytes) {
        throw UsageError(fmt::format("a host's name is over {} bytes long", max_name_bytes));
      }
      names.push_back(head + tail);
    }
  }
  return names;
}

}  // namespace

std::vector<std::string_view> split_list(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  bool bracketed = false;
  std::size_t start = 0;
  for (std::size_t at = 0; at <= text.size(); ++at) {
    if (at == text.size() || (text[at] == separator && !bracketed)) {
      pieces.push_back(trim(text.substr(start, at - start)));
      start = at + 1;
    } else if (text[at] == '[' || text[at] == ']') {
      bracketed = text[at] == '[';
    }
  }
  return pieces;
}

int parse_number(std::string_view text, int least, int most, std::string_view what) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < least || number > most) {
    throw UsageError(fmt::format("{} is not a whole number from {} to {}", what, least, most));
  }
  return number;
}

HostAndSuffix split_suffix(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  if (colon == npos || (text.find(':') != colon && text[colon - 1] != ']')) return {text, {}};
  return {text.substr(0, colon), text.substr(colon)};
}

std::vector<std::string> expand_names(std::string_view pattern) {
  if (pattern.empty()) throw UsageError("a host's name is missing");
  if (pattern.find(':') != npos) return {parse_ipv6(pattern)};
  if (pattern.starts_with('-')) throw UsageError("a host's name cannot start with \"-\"");

  std::vector<std::string> names{""};
  while (!pattern.empty()) {
    const std::size_t end = pattern.find(pattern.starts_with('[') ? ']' : '[');
    if (pattern.starts_with('[')) {
      if (end == npos) throw UsageError("a \"[\" is not closed");
      const std::string_view ranges = pattern.substr(1, end - 1);
      names = each_with_each(names, expand_ranges(ranges, max_hosts / names.size()));
      pattern.remove_prefix(end + 1);
    } else {
      const std::string_view text = pattern.substr(0, end);
      if (!is_plain(text)) {
        throw UsageError(R"(a host's name holds only letters, digits, "-", "." and "_")");
      }
      names = each_with_each(names, {std::string(text)});
      pattern.remove_prefix(text.size());
    }
  }
  return names;
}

}  // namespace stretto::detail::inline launch
