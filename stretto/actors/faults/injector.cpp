#include "stretto/actors/faults/injector.hpp"

#include <fmt/format.h>

#include "stretto/actors/faults/relay.hpp"

namespace stretto::detail {
using namespace control;

Arm::Reply Injector::handle(Arm /*arm*/) {
  Arm::Reply armed;
  const std::optional<Rank> rank = roster_.rank_at(sender());
  for (std::uint32_t index = 0; rank && index < faults_.size(); ++index) {
    const Fault& fault = faults_[index];
    const bool is_target =
        fault.rank ? fault.rank == rank : fault.host == roster_.name_of(roster_.host_of(*rank));
    if (is_target && !fired_.contains(index)) armed[index] = fault;
  }
  return armed;
}

bool Injector::handle(Fire fire) {
  const std::optional<Rank> rank = roster_.rank_at(sender());
  if (!rank) return false;
  const Fault& fault = faults_.at(fire.fault);
  const auto [firing, is_first] = fired_.emplace(fire.fault, sender());
  if (!is_first) return fault.steps > 1 && firing->second == sender();
  printer_.send(Printer::Notice{fmt::format("--fault {} fires on {} at step {}", fault.spec,
                                            roster_.describe(*rank), fire.step),
                                fault_event(fault, *rank, fire.step)});
  spread(fault.kind, *rank);
  return true;
}

// The source cuts its own link, once it has the reply.
void Injector::spread(FaultKind kind, Rank source) {
  const int host = roster_.host_of(source);
  const Rank agent = Roster::node_of_agent(roster_.agents()[host]);
  if (kind == FaultKind::lose_host) find<Victim>(agent, victim_name).send(LoseHost{});
  if (kind != FaultKind::cut_link) return;
  find<Victim>(agent, victim_name).send(CutLink{});
  for (Rank rank = 0; rank < roster_.size(); ++rank) {
    if (rank == source || roster_.host_of(rank) != host) continue;
    find<Victim>(roster_.node_of_rank(rank), victim_name).send(CutLink{});
  }
}

void Injector::handle(Conclude /*conclude*/) {
  for (std::uint32_t index = 0; index < faults_.size(); ++index) {
    if (fired_.contains(index)) continue;
    printer_.send(Printer::Notice{fmt::format("--fault {} never fired", faults_[index].spec)});
  }
}

}  // namespace stretto::detail
