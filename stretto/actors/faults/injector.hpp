// The job's one record of which faults have fired. It outlives every rank, and a rank asks it
// before acting, so no fault fires twice and none goes unrecorded.
#pragma once

#include "stretto/actors/faults/messages.hpp"
#include "stretto/actors/printer.hpp"
#include "stretto/actors/rank_map.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

class Injector : public Actor {
 public:
  /// Makes the injector report the faults that never fired.
  struct Conclude {
    using Reply = void;
  };
  using Accepts = Messages<control::Arm, control::Fire, Conclude>;

  /// `rank_map` and `fired` are the coordinator's.
  Injector(std::vector<Fault> faults, const RankMap& rank_map, FiredFaults& fired,
           ActorRef<Printer> printer)
      : faults_(std::move(faults)),
        rank_map_(rank_map),
        fired_(fired),
        printer_(std::move(printer)) {}

  control::Arm::Reply handle(control::Arm arm);
  bool handle(control::Fire fire);
  void handle(Conclude conclude);

 private:
  bool is_target(const FaultTarget& target, Rank rank) const;
  void relay_to_host(FaultKind kind, Rank source);
  void impair_links(const Fault& fault);

  std::vector<Fault> faults_;
  const RankMap& rank_map_;
  FiredFaults& fired_;
  ActorRef<Printer> printer_;
};

}  // namespace stretto::detail::inline actors
