#include "stretto/actors/faults/injector.hpp"

#include <fmt/format.h>

#include "stretto/actors/faults/relay.hpp"

namespace stretto::detail::inline actors {
using namespace control;

Arm::Reply Injector::handle(Arm /*arm*/) {
  Arm::Reply armed;
  const std::optional<Rank> rank = rank_map_.rank_at(sender());
  for (std::uint32_t index = 0; rank && index < faults_.size(); ++index) {
    const Fault& fault = faults_[index];
    const bool is_target =
        fault.rank ? fault.rank == rank : fault.host == rank_map_.name_of(rank_map_.host_of(*rank));
    if (is_target && !fired_.contains(index)) armed[index] = fault;
  }
  return armed;
}

bool Injector::handle(Fire fire) {
  const std::optional<Rank> rank = rank_map_.rank_at(sender());
  if (!rank) return false;
  const Fault& fault = faults_.at(fire.fault);
  const auto [firing, is_first] = fired_.emplace(fire.fault, sender());
  if (!is_first) return fault.steps > 1 && firing->second == sender();
  printer_.send(Printer::Notice{fmt::format("--fault {} fires on {} at step {}", fault.spec,
                                            rank_map_.describe(*rank), fire.step),
                                fault_event(fault, *rank, fire.step)});
  relay_to_host(fault.kind, *rank);
  return true;
}

// Passes a fault that affects a whole host to that host's other processes. The rank that fired it
// cuts its own link, once it has the reply.
void Injector::relay_to_host(FaultKind kind, Rank source) {
  const int host = rank_map_.host_of(source);
  const Rank agent = RankMap::node_of_agent(rank_map_.agents()[host]);
  if (kind == FaultKind::lose_host) find<FaultRelay>(agent, fault_relay_name).send(LoseHost{});
  if (kind != FaultKind::cut_link) return;
  find<FaultRelay>(agent, fault_relay_name).send(CutLink{});
  for (Rank rank = 0; rank < rank_map_.size(); ++rank) {
    if (rank == source || rank_map_.host_of(rank) != host) continue;
    find<FaultRelay>(rank_map_.node_of_rank(rank), fault_relay_name).send(CutLink{});
  }
}

void Injector::handle(Conclude /*conclude*/) {
  for (std::uint32_t index = 0; index < faults_.size(); ++index) {
    if (fired_.contains(index)) continue;
    printer_.send(Printer::Notice{fmt::format("--fault {} never fired", faults_[index].spec)});
  }
}

}  // namespace stretto::detail::inline actors
