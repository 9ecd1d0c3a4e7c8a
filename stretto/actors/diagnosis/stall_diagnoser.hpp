// Explains a stall, or a silent rank, from the flight records of all ranks. It must be asked before
// the ranks are stopped.
#pragma once

#include <optional>
#include <vector>

#include "stretto/actors/rank_map.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

class StallDiagnoser : public Actor {
 public:
  /// How long to wait for a flight record. Only a rank that has frozen, and that the coordinator
  /// does not suspect yet, takes this long.
  static constexpr Duration patience = std::chrono::seconds(3);

  /// The reply is `report`, improved by what the flight records show.
  struct Diagnose {
    static constexpr bool local_only = true;
    RankMap rank_map;
    std::vector<Rank> responsive_ranks;
    std::string report;
    /// The rank that the report is about. Without one, it is about a stall.
    std::optional<Rank> silent;
    /// The timeout of the call that has stalled, if that was not the stall timeout.
    std::optional<Duration> own_timeout;
    using Reply = std::string;
  };
  using Accepts = Messages<Diagnose>;

  explicit StallDiagnoser(Duration stall_timeout) : stall_timeout_(stall_timeout) {}

  Future<std::string> handle(Diagnose query);

 private:
  Duration stall_timeout_;
};

}  // namespace stretto::detail::inline actors
