// Deals a job's ranks to the hosts that are left. A spare takes a lost host's place in the order,
// and the other hosts keep their ranks as far as they can, since that is where their state lies.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

class HostPool {
 public:
  HostPool() = default;
  explicit HostPool(const Job& job);

  /// `agent` is a host's place in the pool, which a host that is taken back gets anew.
  const Host& host(int agent) const { return pool_.at(agent); }
  /// Returns its place. It gets no ranks until it is included.
  int add(Host host);
  /// Makes it a spare unless it is in use, and gives it these slots.
  void include(int agent, Host host);
  /// Takes a host out.
  void lose(int agent);
  /// Takes one of a host's slots out, also for when that host is taken back.
  void lose_slot(int agent, int slot);
  /// From now on the job may run on any number of ranks that its layout allows.
  void allow_fewer() { least_ = 1; }
  /// Nothing if too few slots are left.
  std::optional<HostAssignment> assignment() const;
  /// The fewest slots that the job can run on.
  int needed() const;
  bool allows(int ranks) const { return ranks >= needed() && ranks % multiple_ == 0; }
  /// Why there is no assignment.
  std::string shortage() const;

  auto wire_fields() {
    auto& [pool, wanted, least, multiple, places, spares, lost_slots] = *this;
    return std::tie(pool, wanted, least, multiple, places, spares, lost_slots);
  }

 private:
  struct Place {
    int agent = 0;
    /// How many ranks this place had at the start.
    int share = 0;
  };

  int slots() const;
  Host without_lost_slots(Host host) const;

  std::vector<Host> pool_;
  int wanted_ = 0;
  int least_ = 0;
  int multiple_ = 1;
  std::vector<Place> places_;
  std::vector<int> spares_;
  /// By the name of their host.
  std::map<std::string, std::set<int>> lost_slots_;
};

}  // namespace stretto::detail::inline actors
