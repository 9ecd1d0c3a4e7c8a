// The flight records of a job's ranks, laid side by side: who waits in which call, and for whom.
// Many ranks wait for one that itself only waits, so the laggard is sought at the end of that
// chain.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "stretto/actors/rank_map.hpp"
#include "stretto/transports/flight_recorder.hpp"

namespace stretto::detail::inline actors {

/// A rank that did not answer has no entry.
using FlightRecords = std::map<Rank, FlightRecord>;

class StallAnalysis {
 public:
  explicit StallAnalysis(FlightRecords records);

  /// As in "rank 2 (b) has not reached barrier, where ranks 0, 1 wait". Empty if every rank has
  /// reached each call that is open.
  std::string laggards(const RankMap& rank_map) const;
  /// As in "ranks 0, 1 wait for it in barrier". Empty if none does.
  std::string waiting_for(Rank rank) const;
  /// Whether ranks wait for one that is in no call, and so is busy with its own program.
  bool awaits_a_program() const;
  bool has_open_calls() const { return !calls_.empty(); }

 private:
  struct UnfinishedCall {
    std::string what;
    bool is_logged = true;
    std::vector<Rank> present;
    std::vector<Rank> absent;
  };

  /// How clearly the rank is itself blocked by others. The rank with the lowest score is the
  /// likeliest cause of the stall.
  int blocked_score_of(Rank rank) const;
  std::string describe(const UnfinishedCall& call, const std::vector<Rank>& absent,
                       const RankMap& rank_map) const;

  FlightRecords records_;
  /// Keyed by the call's sequence, and its number within that.
  std::map<std::pair<std::uint64_t, std::uint64_t>, UnfinishedCall> calls_;
  /// For each rank that others wait for, the call to name in a report: a logged one if there is
  /// any, and then the one in which most ranks wait.
  std::map<Rank, const UnfinishedCall*> awaited_;
};

}  // namespace stretto::detail::inline actors
