#include "stretto/actors/faults/injector.hpp"

#include <fmt/format.h>

#include "stretto/actors/faults/relay.hpp"

namespace stretto::detail::inline actors {
using namespace control;

bool Injector::is_target(const FaultTarget& target, Rank rank) const {
  return target.rank ? target.rank == rank
                     : target.host == rank_map_.name_of(rank_map_.host_of(rank));
}

Arm::Reply Injector::handle(Arm /*arm*/) {
  Arm::Reply armed;
  const std::optional<Rank> rank = rank_map_.rank_at(sender());
  for (std::uint32_t index = 0; rank && index < faults_.size(); ++index) {
    if (!fired_.contains(index) && is_target(faults_[index].target, *rank)) {
      armed[index] = faults_[index];
    }
  }
  return armed;
}

bool Injector::handle(Fire fire) {
  const std::optional<Rank> rank = rank_map_.rank_at(sender());
  if (!rank) return false;
  const Fault& fault = faults_.at(fire.fault);
  const auto [firing, is_first] = fired_.emplace(fire.fault, sender());
  if (!is_first) return fault.steps > 1 && firing->second == sender();
  std::string text = fmt::format("--fault {} fires on {}", fault.spec, rank_map_.describe(*rank));
  if (fault.point != FaultPoint::recovery) {
    text += fmt::format(" at {} {}", fault.actor.empty() ? "step" : "message", fire.step);
  }
  if (fault.seed) text += fmt::format("; {}={} draws the same", seed_variable, *fault.seed);
  printer_.send(Printer::Notice{text, fault_event(fault, *rank, fire.step)});
  fault.impairs_links() ? impair_links(fault) : relay_to_host(fault.kind, *rank);
  return true;
}

// The rank that fired it is told before it has the reply, and so before it goes on.
void Injector::impair_links(const Fault& fault) {
  for (Rank rank = 0; rank < rank_map_.size(); ++rank) {
    if (!is_target(fault.target, rank)) continue;
    LinkFault links{.pause = fault.kind == FaultKind::delay ? fault.delay : Duration{},
                    .latency = fault.kind == FaultKind::slow_link ? fault.delay : Duration{},
                    .cuts = fault.kind == FaultKind::partition};
    for (Rank peer = 0; peer < rank_map_.size(); ++peer) {
      if (fault.peer ? is_target(*fault.peer, peer) : !is_target(fault.target, peer)) {
        links.peers.push_back(peer);
      }
    }
    find<Messages<ImpairLinks>>(rank_map_.node_of_rank(rank), fault_relay_name)
        .send(ImpairLinks{std::move(links)});
  }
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
