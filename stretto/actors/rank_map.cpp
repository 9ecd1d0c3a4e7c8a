#include "stretto/actors/rank_map.hpp"

#include <numeric>

#include <fmt/format.h>

namespace stretto::detail::inline actors {

RankMap::RankMap(const std::vector<Host>& hosts)
    : RankMap({hosts, std::vector<int>(hosts.size())},
              node_of_agent(static_cast<int>(hosts.size()))) {
  std::iota(agents_.begin(), agents_.end(), 0);
}

RankMap::RankMap(HostAssignment assignment, Rank first_node)
    : hosts_(std::move(assignment.hosts)),
      agents_(std::move(assignment.agents)),
      first_node_(first_node) {
  for (int host = 0; host < this->hosts(); ++host) {
    first_rank_.push_back(size());
    host_of_.insert(host_of_.end(), hosts_[host].ranks, host);
  }
}

RankPosition RankMap::position(Rank rank) const {
  const int host = host_of(rank);
  return {rank, size(), rank - first_rank_[host], hosts_[host].ranks, host};
}

std::string RankMap::describe(Rank rank) const {
  return fmt::format("rank {} ({})", rank, hosts_[host_of(rank)].name);
}

std::map<std::string, std::string> RankMap::variables(Rank rank, int threads) const {
  const RankPosition place = position(rank);
  const std::initializer_list<std::pair<const char*, int>> numbers{
      {"RANK", rank},
      {"WORLD_SIZE", size()},
      {"LOCAL_RANK", place.local_rank},
      {"LOCAL_WORLD_SIZE", place.local_size},
      {"GROUP_RANK", host_of(rank)},
      {"GROUP_WORLD_SIZE", hosts()},
      {"OMP_NUM_THREADS", threads},
      {"MKL_NUM_THREADS", threads},
      {"PYTHONUNBUFFERED", 1}};
  std::map<std::string, std::string> variables;
  for (const auto& [name, number] : numbers) variables[name] = std::to_string(number);
  return variables;
}

Rank RankMap::node_of_rank(Rank rank) const {
  const auto replaced = processes_.find(rank);
  return first_node_ + (replaced == processes_.end() ? rank : replaced->second);
}

std::optional<Rank> RankMap::rank_at(Rank node) const {
  const Rank process = node - first_node_;
  if (process >= 0 && process < size() && !processes_.contains(process)) return process;
  for (const auto& [rank, own] : processes_) {
    if (own == process) return rank;
  }
  return std::nullopt;
}

}  // namespace stretto::detail::inline actors
