// Deals a job's ranks to the hosts that are left. A spare takes a lost host's place in the order,
// and the other hosts keep their ranks as far as they can, since that is where their state lies.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

class HostPool {
 public:
  explicit HostPool(const Job& job);

  /// For good. `agent` is a place in the job's pool.
  void lose(int agent);
  /// Nothing if too few slots are left.
  std::optional<HostAssignment> assignment() const;
  /// Why there is no cast.
  std::string shortage() const;

 private:
  struct Place {
    int agent = 0;
    /// How many ranks this place had at the start.
    int share = 0;
  };

  int slots() const;

  std::vector<Host> pool_;
  int wanted_;
  int least_;
  int multiple_;
  std::vector<Place> places_;
  std::deque<int> spares_;
};

}  // namespace stretto::detail::inline actors
