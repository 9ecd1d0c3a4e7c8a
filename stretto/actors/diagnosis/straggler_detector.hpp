// Warns, once for each, of ranks that are always slow. A rank is held only against those of its
// cohort that had at least as many microbatches, and its quickest step against their usual one.
#pragma once

#include <map>
#include <set>

#include "stretto/actors/diagnosis/work_time.hpp"
#include "stretto/actors/printer.hpp"
#include "stretto/actors/rank_map.hpp"

namespace stretto::detail {

class PaceWatch : public Actor {
 public:
  using Accepts = Messages<Pace>;

  /// `roster` is the coordinator's.
  PaceWatch(const Roster& roster, ActorRef<Printer> printer)
      : roster_(roster), printer_(std::move(printer)) {}

  void handle(Pace pace);

 private:
  using Round = std::map<Rank, Pace>;

  void judge(const Round& round);

  const Roster& roster_;
  ActorRef<Printer> printer_;
  /// For each cohort, the round that is not yet complete.
  std::map<std::uint64_t, Round> rounds_;
  std::set<std::string> named_;
};

}  // namespace stretto::detail
