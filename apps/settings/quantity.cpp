#include "apps/settings/quantity.hpp"

#include <charconv>
#include <cmath>

#include <fmt/format.h>

#include "stretto/runtime/error.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {
namespace {

/// NaN if it is no prefix. In a count, B is a billion.
double scale_of(std::string_view prefix, const Quantity& quantity) {
  if (prefix.empty()) return 1;
  if (prefix == "B" && quantity.unit.empty()) return 1e9;
  const std::size_t power = std::string_view("KMGTP").find(prefix[0] == 'k' ? 'K' : prefix[0]);
  const bool is_binary = prefix.substr(1) == "i";
  if (power == std::string_view::npos || (prefix.size() > 1 && !is_binary)) return NAN;
  return std::pow(is_binary ? 1024 : 1000, power + 1);
}

}  // namespace

double parse_quantity(const std::string& flag, const std::string& text, const Quantity& quantity) {
  double value = NAN;
  const char* end = text.data() + text.size();
  std::string_view rest(std::from_chars(text.data(), end, value).ptr, end);
  if (rest.starts_with(' ')) rest.remove_prefix(1);
  // The unit may stop short of its "/s".
  for (const auto unit : {quantity.unit, quantity.unit.substr(0, quantity.unit.find('/'))}) {
    if (!rest.ends_with(unit)) continue;
    rest.remove_suffix(unit.size());
    break;
  }
  value *= scale_of(rest, quantity);
  const bool is_whole = std::abs(value - std::round(value)) <= value * 1e-12;
  if (value >= quantity.least && value <= quantity.most && (is_whole || !quantity.unit.empty())) {
    return std::round(value);
  }
  throw UsageError(fmt::format("{} is {}: it must be {}", flag, shown(text), quantity.wanted));
}

}  // namespace stretto::detail::inline apps
