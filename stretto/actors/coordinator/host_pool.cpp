#include "stretto/actors/coordinator/host_pool.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "stretto/launch/hosts/selection.hpp"

namespace stretto::detail::inline actors {

HostPool::HostPool(const Job& job)
    : pool_(job.pool()),
      wanted_(job.is_elastic() ? job.most_ranks - (job.most_ranks % job.rank_multiple)
                               : count_ranks(job.hosts)),
      least_(job.min_ranks > 0 ? job.min_ranks : wanted_),
      multiple_(job.rank_multiple) {
  for (int agent = 0; agent < std::ssize(pool_); ++agent) {
    if (agent < std::ssize(job.hosts)) {
      places_.push_back({agent, job.hosts[agent].ranks});
    } else {
      spares_.push_back(agent);
    }
  }
}

int HostPool::add(Host host) {
  pool_.push_back(std::move(host));
  return static_cast<int>(pool_.size()) - 1;
}

void HostPool::include(int agent, Host host) {
  pool_.at(agent) = without_lost_slots(std::move(host));
  if (std::ranges::count(places_, agent, &Place::agent) + std::ranges::count(spares_, agent) == 0)
    spares_.push_back(agent);
}

void HostPool::lose(int agent) {
  std::erase(spares_, agent);
  const auto place = std::ranges::find(places_, agent, &Place::agent);
  if (place == places_.end()) return;
  if (spares_.empty()) {
    places_.erase(place);
  } else {
    place->agent = spares_.front();
    spares_.erase(spares_.begin());
  }
}

void HostPool::lose_slot(int agent, int slot) {
  lost_slots_[pool_.at(agent).name].insert(slot);
  pool_[agent] = without_lost_slots(pool_[agent]);
}

Host HostPool::without_lost_slots(Host host) const {
  const auto lost = lost_slots_.find(host.name);
  if (lost == lost_slots_.end()) return host;
  if (host.slots.empty()) {
    for (int slot = 0; slot < host.ranks; ++slot) host.slots.push_back(slot);
  }
  std::erase_if(host.slots, [&](int slot) { return lost->second.contains(slot); });
  host.ranks = static_cast<int>(host.slots.size());
  return host;
}

int HostPool::slots() const {
  int slots = 0;
  for (const Place& place : places_) slots += pool_[place.agent].ranks;
  for (const int spare : spares_) slots += pool_[spare].ranks;
  return slots;
}

std::optional<HostAssignment> HostPool::assignment() const {
  const int free = slots();
  int undealt = free >= wanted_ ? wanted_ : free - (free % multiple_);
  if (undealt < least_) return std::nullopt;

  std::vector<Place> dealt = places_;
  for (const int spare : spares_) dealt.push_back({spare, 0});
  for (Place& place : dealt) {
    place.share = std::min({place.share, pool_[place.agent].ranks, undealt});
    undealt -= place.share;
  }
  HostAssignment assignment;
  for (const Place& place : dealt) {
    const int more = std::min(pool_[place.agent].ranks - place.share, undealt);
    undealt -= more;
    if (place.share + more == 0) continue;
    assignment.hosts.push_back(fill_hosts({pool_[place.agent]}, place.share + more).front());
    assignment.agents.push_back(place.agent);
  }
  return assignment;
}

int HostPool::needed() const {
  return std::min(wanted_, (least_ + multiple_ - 1) / multiple_ * multiple_);
}

std::string HostPool::shortage() const {
  const int free = slots();
  return fmt::format("{} slot{} left, and the job needs {}; see --min-ranks", free,
                     free == 1 ? " is" : "s are", needed());
}

}  // namespace stretto::detail::inline actors
