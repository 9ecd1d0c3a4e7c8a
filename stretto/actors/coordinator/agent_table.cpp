#include "stretto/actors/coordinator/agent_table.hpp"

#include <span>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace stretto::detail::inline actors {
namespace {

constexpr std::size_t max_stderr_bytes = 1000;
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
  for (const Host& host : hosts) agents_.push_back({host.name});
}

void AgentTable::add(const std::string& name) {
  agents_.push_back({name});
  facts_.emplace_back();
}

bool AgentTable::mark_starting(int host) {
  if (agents_.at(host).state != State::spare) return false;
  agents_[host].state = State::starting;
  return true;
}

bool AgentTable::are_registered(const std::vector<int>& hosts) const {
  return std::ranges::all_of(hosts, [this](int host) { return is_registered(host); });
}

void AgentTable::register_agent(int host, HostFacts facts) {
  agents_.at(host).state = State::registered;
  agents_[host].stderr_tail.clear();  // Banners and warnings, which have stopped nothing.
  facts_[host] = std::move(facts);
}

void AgentTable::note_stderr(int host, const std::string& bytes) {
  std::string& stderr_tail = agents_.at(host).stderr_tail;
  stderr_tail += bytes;
  if (stderr_tail.size() > max_stderr_bytes)
    stderr_tail.erase(0, stderr_tail.size() - max_stderr_bytes);
}

std::string AgentTable::describe_late_start(int host, Duration timeout) const {
  std::vector<std::string_view> others;
  for (int other = 0; other < size(); ++other) {
    const Entry& entry = agents_[other];
    if (other != host && entry.state == State::starting) others.push_back(entry.name);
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
  const std::string stderr_tail = as_one_line(agents_[host].stderr_tail);
  return fmt::format("the agent on {} {}{}{}", agents_[host].name, what,
                     stderr_tail.empty() ? "" : ": ", stderr_tail);
}

}  // namespace stretto::detail::inline actors
