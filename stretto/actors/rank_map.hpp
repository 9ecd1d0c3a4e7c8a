// Which host runs each rank, and each process's number among the nodes that exchange control
// messages: the coordinator is 0, then come the agents, then the ranks of each generation. An
// independent rank that is restarted gets the next free number.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "stretto/launch/job.hpp"
#include "stretto/launch/rank_info.hpp"

namespace stretto::detail::inline actors {

/// The hosts that one generation runs on.
struct HostAssignment {
  /// With the ranks and slots that each is to use.
  std::vector<Host> hosts;
  /// Each host's place in the job's pool, which is the number of its agent.
  std::vector<int> agents;

  bool has(int agent) const { return std::ranges::count(agents, agent) > 0; }
  bool operator==(const HostAssignment&) const = default;
};

class RankMap {
 public:
  RankMap() = default;
  RankMap(HostAssignment assignment, Rank first_node);
  /// The map of a job's first generation, if it has no spare host.
  explicit RankMap(const std::vector<Host>& hosts);

  int size() const { return static_cast<int>(host_of_.size()); }
  int hosts() const { return static_cast<int>(hosts_.size()); }
  const std::vector<Host>& host_list() const { return hosts_; }
  HostAssignment assignment() const { return {hosts_, agents_}; }
  int host_of(Rank rank) const { return host_of_[rank]; }
  const std::string& name_of(int host) const { return hosts_[host].name; }
  void rename(int host, std::string name) { hosts_[host].name = std::move(name); }
  RankPosition position(Rank rank) const;
  /// As in "rank 2 (node1)".
  std::string describe(Rank rank) const;
  /// What torchrun would set for this rank, but for the master's address and port.
  std::map<std::string, std::string> variables(Rank rank, int threads) const;

  /// The number of each host's agent.
  const std::vector<int>& agents() const { return agents_; }
  /// How many node numbers the job has given out, those of earlier generations included.
  int nodes() const { return first_node_ + size() + replacements_; }
  Rank first_node() const { return first_node_; }
  static Rank node_of_agent(int agent) { return 1 + agent; }
  Rank node_of_rank(Rank rank) const;
  /// Gives the rank a new node.
  void replace(Rank rank) { processes_[rank] = size() + replacements_++; }
  /// The nodes of the ranks that have been replaced, counted from first_node().
  const std::map<Rank, Rank>& processes() const { return processes_; }
  /// Nothing if that node is an agent, or a rank of another generation, or has been replaced.
  std::optional<Rank> rank_at(Rank node) const;
  static int agent_at(Rank node) { return node - 1; }

  auto wire_fields() {
    auto& [hosts, agents, first_node, host_of, first_rank, processes, replacements] = *this;
    return std::tie(hosts, agents, first_node, host_of, first_rank, processes, replacements);
  }

 private:
  std::vector<Host> hosts_;
  std::vector<int> agents_;
  Rank first_node_ = 0;
  std::vector<int> host_of_;
  std::vector<Rank> first_rank_;
  std::map<Rank, Rank> processes_;
  int replacements_ = 0;
};

}  // namespace stretto::detail::inline actors
