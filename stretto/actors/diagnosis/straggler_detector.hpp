// Warns once of each rank that is consistently slow. It compares the rank's quickest step with the
// median step of those ranks in its peer group that had at least as many microbatches.
#pragma once

#include <map>
#include <set>

#include "stretto/actors/diagnosis/work_time.hpp"
#include "stretto/actors/printer.hpp"
#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

class StragglerDetector : public Actor {
 public:
  using Accepts = Messages<WorkTime>;

  /// `rank_map` is the coordinator's, and must outlive this actor.
  StragglerDetector(const RankMap& rank_map, ActorRef<Printer> printer)
      : rank_map_(rank_map), printer_(std::move(printer)) {}

  void handle(WorkTime work_time);

 private:
  using Round = std::map<Rank, WorkTime>;

  void judge(const Round& round);

  const RankMap& rank_map_;
  ActorRef<Printer> printer_;
  /// For each peer group, the round that is not yet complete.
  std::map<std::uint64_t, Round> rounds_;
  std::set<std::string> named_;
};

}  // namespace stretto::detail::inline actors
