#include "apps/doctor/findings.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>

namespace stretto::detail::inline apps {
namespace {

constexpr std::size_t hosts_width = 32;

std::vector<std::string> wrapped(const std::vector<std::string>& hosts) {
  std::vector<std::string> lines;
  for (const std::string& host : hosts) {
    if (!lines.empty()) lines.back() += ",";
    if (lines.empty() || lines.back().size() + host.size() + 2 > hosts_width) {
      lines.push_back(host);
    } else {
      lines.back() += " " + host;
    }
  }
  return lines;
}

std::string counted(int count, const char* noun) {
  return fmt::format("{} {}{}", count == 0 ? "no" : std::to_string(count), noun,
                     count == 1 ? "" : "s");
}

}  // namespace

void FindingTable::add(const std::string& check, const std::string& host, Finding finding) {
  auto row = std::ranges::find(rows_, check, &Row::check);
  while (row != rows_.end() && row->check == check && row->finding != finding) ++row;
  if (row == rows_.end() || row->check != check)
    row = rows_.insert(row, {check, std::move(finding)});
  row->hosts.push_back(host);
}

int FindingTable::count(Health health) const {
  return static_cast<int>(
      std::ranges::count(rows_, health, [](const Row& row) { return row.finding.health; }));
}

std::string FindingTable::text() const {
  using Line = std::array<std::string, 4>;
  std::vector<Line> lines{{"STATE", "CHECK", "HOSTS", "FOUND"}};
  for (const auto& [check, finding, hosts] : rows_) {
    constexpr std::array states{"ok", "warning", "FAULT"};
    const std::size_t first = lines.size();
    const bool is_all = hosts.size() == hosts_ && hosts_ > 3;
    for (std::string& part : wrapped(is_all ? std::vector{fmt::format("all {}", hosts_)} : hosts)) {
      lines.push_back({"", "", std::move(part)});
    }
    lines[first] = {states.at(static_cast<int>(finding.health)), check, lines[first][2],
                    finding.found};
    if (finding.remedy.empty()) continue;
    lines.resize(std::max(lines.size(), first + 2));
    lines[first + 1][3] = "remedy: " + finding.remedy;
  }

  std::array<std::size_t, 3> widths{};
  for (const Line& line : lines) {
    for (std::size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::string text;
  for (const Line& line : lines) {
    for (std::size_t i = 0; i < widths.size(); ++i)
      text += fmt::format("{:{}}  ", line[i], widths[i]);
    text += line.back();
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  }
  return fmt::format("{}\n{}: {}, {}\n", text, counted(static_cast<int>(hosts_), "host"),
                     counted(count(Health::fault), "fault"),
                     counted(count(Health::warning), "warning"));
}

}  // namespace stretto::detail::inline apps
