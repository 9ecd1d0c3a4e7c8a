#include "stretto/launch/process/rescue_report.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stretto/launch/console/events.hpp"

namespace stretto::detail::inline launch {
namespace {

constexpr std::string_view report_opening = "stretto rescue ";

}  // namespace

std::string RescueReport::line() const {
  return fmt::format("{}[{}, {}, {}]\n", report_opening, static_cast<int>(kind), step,
                     json_quoted(text));
}

std::optional<RescueReport> RescueReport::parse(std::string_view line) try {
  if (!line.starts_with(report_opening)) return std::nullopt;
  const auto fields = nlohmann::json::parse(line.substr(report_opening.size()));
  return RescueReport{fields.at(0).get<Kind>(), fields.at(1).get<std::int64_t>(),
                      fields.at(2).get<std::string>()};
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

}  // namespace stretto::detail::inline launch
