// Deals a job's ranks to the hosts that are left. A spare takes a lost host's place in the order,
// and the other hosts keep their ranks as far as they can, since that is where their state lies.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

class HostPool {
 public:
  HostPool() = default;
  explicit HostPool(const Job& job);

  /// Takes a host out for good. `agent` is its place in the job's pool.
  void lose(int agent);
  /// Nothing if too few slots are left.
  std::optional<HostAssignment> assignment() const;
  /// Why there is no assignment.
  std::string shortage() const;

  auto wire_fields() {
    auto& [pool, wanted, least, multiple, places, spares] = *this;
    return std::tie(pool, wanted, least, multiple, places, spares);
  }

 private:
  struct Place {
    int agent = 0;
    /// How many ranks this place had at the start.
    int share = 0;
  };

  int slots() const;

  std::vector<Host> pool_;
  int wanted_ = 0;
  int least_ = 0;
  int multiple_ = 1;
  std::vector<Place> places_;
  std::vector<int> spares_;
};

}  // namespace stretto::detail::inline actors
