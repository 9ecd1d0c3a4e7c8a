#include "stretto/actors/coordinator/agent_table.hpp"

#include <span>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace stretto::detail::inline actors {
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

AgentTable::AgentTable(const std::vector<Host>& hosts) : facts_(hosts.size()) {
  for (const Host& host : hosts) members_.push_back({host.name});
}

bool AgentTable::call(int host) {
  if (members_.at(host).state != State::spare) return false;
  members_[host].state = State::called;
  return true;
}

bool AgentTable::has_all(const std::vector<int>& hosts) const {
  return std::ranges::all_of(hosts, [this](int host) { return has(host); });
}

void AgentTable::register_agent(int host, HostFacts facts) {
  members_.at(host).state = State::registered;
  members_[host].said.clear();  // Banners and warnings, which have stopped nothing.
  facts_[host] = std::move(facts);
}

void AgentTable::hear(int host, const std::string& bytes) {
  std::string& said = members_.at(host).said;
  said += bytes;
  if (said.size() > max_said_bytes) said.erase(0, said.size() - max_said_bytes);
}

std::string AgentTable::lateness(int host, Duration timeout) const {
  std::vector<std::string_view> others;
  for (int other = 0; other < size(); ++other) {
    const Member& member = members_[other];
    if (other != host && member.state == State::called) others.push_back(member.name);
  }
  std::string text = fmt::format("did not start in {:g} s", to_seconds(timeout));
  const std::size_t named = std::min(others.size(), max_names);
  if (named > 0) {
    text += fmt::format(", nor did that on {}", fmt::join(std::span(others).first(named), ", "));
  }
  if (named < others.size()) text += fmt::format(" and {} more", others.size() - named);
  return text + "; check that it can be reached, or see --start-timeout";
}

std::string AgentTable::report(int host, const std::string& what) const {
  const std::string said = as_one_line(members_[host].said);
  return fmt::format("the agent on {} {}{}{}", members_[host].name, what, said.empty() ? "" : ": ",
                     said);
}

}  // namespace stretto::detail::inline actors
