#include "stretto/launch/process/rescue_report.hpp"

#include <nlohmann/json.hpp>

#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline launch {
namespace {

constexpr std::string_view report_opening = "stretto rescue ";

}  // namespace

std::string RescueReport::line() const {
  return std::string(report_opening) + json_line({kind, step, text}) + '\n';
}

std::optional<RescueReport> RescueReport::parse(std::string_view line) try {
  if (!line.starts_with(report_opening)) return std::nullopt;
  const auto fields = Json::parse(line.substr(report_opening.size()));
  return RescueReport{fields.at(0).get<Kind>(), fields.at(1).get<std::int64_t>(),
                      fields.at(2).get<std::string>()};
} catch (const Json::exception&) {
  return std::nullopt;
}

}  // namespace stretto::detail::inline launch
