#include "stretto/actors/muster.hpp"

#include <span>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace stretto::detail {
namespace {

constexpr std::size_t max_said_bytes = 1000;
constexpr std::size_t max_names = 16;

// Another host wrote it, so none of it may steer the terminal.
std::string as_one_line(std::string_view text) {
  std::string line;
  std::string_view gap;
  for (const char letter : text) {
    if (static_cast<unsigned char>(letter) > ' ') {
      line += std::exchange(gap, "");
      line += letter;
    } else if (!line.empty() && gap != " | ") {
      gap = letter == '\n' ? " | " : " ";
    }
  }
  return line;
}

}  // namespace

Muster::Muster(const std::vector<Host>& hosts) : facts_(hosts.size()) {
  for (const Host& host : hosts) members_.push_back({host.name});
}

void Muster::enlist(int host, control::HostFacts facts) {
  if (!std::exchange(members_.at(host).enlisted, true)) ++enlisted_;
  members_[host].said.clear();  // Banners and warnings, which have stopped nothing.
  facts_[host] = std::move(facts);
}

void Muster::hear(int host, const std::string& bytes) {
  std::string& said = members_.at(host).said;
  said += bytes;
  if (said.size() > max_said_bytes) said.erase(0, said.size() - max_said_bytes);
}

std::string Muster::lateness(Duration timeout) const {
  std::vector<std::string_view> late;
  for (std::size_t host = 0; host < members_.size() && late.size() <= max_names; ++host) {
    if (!members_[host].enlisted) late.push_back(members_[host].name);
  }
  std::string text = fmt::format("did not start in {:g} s", to_seconds(timeout));
  if (late.size() > 1) {
    text += fmt::format(", nor did that on {}", fmt::join(std::span(late).subspan(1), ", "));
  }
  const std::size_t unnamed = members_.size() - enlisted_ - late.size();
  if (unnamed > 0) text += fmt::format(" and {} more", unnamed);
  return text + "; check that it can be reached, or see --start-timeout";
}

std::string Muster::report(int host, const std::string& what) const {
  const std::string said = as_one_line(members_[host].said);
  return fmt::format("the agent on {} {}{}{}", members_[host].name, what, said.empty() ? "" : ": ",
                     said);
}

}  // namespace stretto::detail
