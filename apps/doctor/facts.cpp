#include "apps/doctor/facts.hpp"

#include <cstdio>
#include <sstream>

#include <fmt/format.h>

namespace stretto::detail::inline apps {

void print_facts(const Facts& facts) {
  for (const auto& [name, value] : facts) fmt::print("{}={}\n", name, one_line(value));
  std::fflush(stdout);
}

Facts read_facts(const std::string& text, std::string_view tag) {
  Facts facts;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const std::size_t equals = line.find('=', tag.size());
    if (!line.starts_with(tag) || equals == std::string::npos) continue;
    facts[line.substr(tag.size(), equals - tag.size())] = one_line(line.substr(equals + 1));
  }
  return facts;
}

std::string one_line(std::string_view text) {
  constexpr std::size_t max_bytes = 600;
  std::string line(text.substr(0, max_bytes));
  std::ranges::replace_if(
      line, [](unsigned char letter) { return letter < ' ' || letter == '\x7f'; }, ' ');
  return line.erase(line.find_last_not_of(' ') + 1);
}

}  // namespace stretto::detail::inline apps
