#include "stretto/actors/coordinator/host_roster.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace stretto::detail::inline actors {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_pause = 2s;
constexpr Duration longest_pause = 10min;
/// Each time that a host serves for this long takes one doubling off its next pause.
constexpr Duration proof_of_health = 1min;
constexpr int most_doublings = 9;

auto key_of(const Host& host) { return std::tuple(host.name, host.user, host.port); }

}  // namespace

Duration pause_after(Duration first, int failures) {
  return std::min(first * (1 << std::min(failures, most_doublings)), longest_pause);
}

HostRoster HostRoster::of(const Job& job) {
  HostRoster roster;
  for (int agent = 0; job.is_elastic() && agent < std::ssize(job.pool()); ++agent) {
    roster.entries.push_back({.host = job.pool()[agent], .agent = agent, .is_usable = true});
  }
  return roster;
}

HostRoster::Entry* HostRoster::find(int agent) {
  const auto found = std::ranges::find(entries, std::optional(agent), &Entry::agent);
  return found == entries.end() ? nullptr : &*found;
}

void HostRoster::offer(const std::vector<Host>& hosts) {
  std::map<decltype(key_of({})), std::size_t> known;
  for (std::size_t index = 0; index < entries.size(); ++index) {
    entries[index].is_offered = false;
    known[key_of(entries[index].host)] = index;
  }
  for (const Host& host : hosts) {
    const auto found = known.find(key_of(host));
    Entry& entry = found == known.end() ? entries.emplace_back() : entries[found->second];
    entry.host = host;
    entry.is_offered = true;
    if (!entry.agent) entry.time = {};
  }
}

void HostRoster::lose(int agent, Duration now) {
  Entry* const entry = find(agent);
  if (!entry) return;
  if (entry->is_usable) {
    const auto forgiven = (now - entry->time) / proof_of_health;
    entry->failures -= static_cast<int>(std::min<std::int64_t>(forgiven, entry->failures));
  }
  entry->time = now + pause_after(first_pause, entry->failures);
  entry->failures = std::min(entry->failures + 1, most_doublings);
  entry->agent.reset();
  entry->is_usable = false;
}

bool HostRoster::is_growing() const {
  return std::ranges::any_of(entries, [](const Entry& each) {
    return each.is_offered && !each.is_usable && each.failures == 0;
  });
}

void HostRoster::fill(HostPool& pool) const {
  int offered = 0;
  for (const Entry& each : entries)
    offered += each.is_usable && each.is_offered ? each.host.ranks : 0;
  for (const Entry& each : entries) {
    if (!each.is_usable) continue;
    if (each.is_offered || offered < pool.needed()) {
      pool.include(each.agent.value(), each.host);
    } else {
      pool.lose(each.agent.value());
    }
  }
}

// Each host's files have a copy on the next.
bool outlasts(const std::vector<int>& agents, const std::vector<int>& next) {
  const std::set<int> kept(next.begin(), next.end());
  for (std::size_t host = 0; host < agents.size(); ++host) {
    if (!kept.contains(agents[host]) && !kept.contains(agents[(host + 1) % agents.size()]))
      return false;
  }
  return true;
}

}  // namespace stretto::detail::inline actors
