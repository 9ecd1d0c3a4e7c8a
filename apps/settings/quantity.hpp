// Numbers as users type them with a prefix and a unit, such as 7.5B, 24GiB or 25GB/s.
#pragma once

#include <string>
#include <string_view>

namespace stretto::detail::inline apps {

struct Quantity {
  /// What may follow the number, and be left out.
  std::string_view unit;
  double least = 1;
  double most = 0;
  const char* wanted = "";
};

constexpr Quantity memory_size{"B", 1e6, 1e18, "a size of 1MB or more, such as 80GB or 24GiB"};

/// Throws a UsageError that names the flag.
double parse_quantity(const std::string& flag, const std::string& text, const Quantity& quantity);

}  // namespace stretto::detail::inline apps
