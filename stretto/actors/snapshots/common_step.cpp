#include "stretto/actors/snapshots/common_step.hpp"

#include <algorithm>

namespace stretto::detail::inline actors {

CommonStep::PeerGroup& CommonStep::peer_group_of(const Saver& saver) {
  if (saver.restarts < restarts_) throw Refusal("the job has gone on without this rank");
  if (std::exchange(restarts_, saver.restarts) < saver.restarts) {
    for (auto& [turn, peer_group] : std::exchange(peer_groups_, {})) {
      for (const auto& [rank, member] : peer_group.members) in_step_before_[turn].insert(rank);
      if (!peer_group.is_in_step) in_step_before_.erase(turn);
      for (const auto& [rank, offered] : peer_group.offers) offered.fulfil();
    }
  }
  return peer_groups_[saver.turn];
}

Future<AgreedStep> CommonStep::handle(OfferSteps offer) {
  const Saver saver = offer.saver;
  std::set<Rank> peers(offer.peers.begin(), offer.peers.end());
  peer_group_of(saver).members[saver.rank] = {.offered = {offer.steps.begin(), offer.steps.end()},
                                              .every_steps = offer.every_steps};
  for (const auto& [rank, member] : peer_group_of(saver).members) {
    if (member.every_steps != offer.every_steps) peer_group_of(saver).is_in_step = false;
  }
  peer_group_of(saver).offers[saver.rank].fulfil();
  const std::set<Rank> before = in_step_before_[saver.turn];
  peers.insert(before.begin(), before.end());
  std::vector<Future<>> offers;
  offers.reserve(peers.size());
  for (const Rank peer : peers) offers.push_back(peer_group_of(saver).offers[peer].future());
  const Promise<> over;
  when_all(offers).on_ready([over] { over.fulfil(); });
  const Timer patience = after(patience_, [over] { over.fulfil(); });
  co_await over.future();

  PeerGroup& peer_group = peer_group_of(saver);
  const std::set<std::int64_t>& own = peer_group.members.at(saver.rank).offered;
  std::set<std::int64_t> common = own;
  bool is_alone = true;
  bool has_blank_peer = false;
  for (const Rank peer : peers) {
    if (peer == saver.rank || !peer_group.members.contains(peer)) continue;
    const std::set<std::int64_t>& offered = peer_group.members.at(peer).offered;
    std::erase_if(common, [&](std::int64_t step) { return !offered.contains(step); });
    is_alone = false;
    has_blank_peer = has_blank_peer || offered.empty();
  }
  if (is_alone || own.empty()) co_return AgreedStep{};
  if (!common.empty()) co_return AgreedStep{*common.rbegin()};
  // Once all have had a checkpoint, having none in common means that some were lost or removed.
  if (offer.was_on_all_disks == 0 && (has_blank_peer || before.contains(saver.rank))) {
    co_return AgreedStep{
        0, "the job's checkpointers have not yet saved a step in common, so all start over"};
  }
  peer_group.is_in_step = false;
  co_return AgreedStep{
      .remark = "the job's checkpointers have no step in common, so each goes on from its own"};
}

bool CommonStep::follow(PeerGroup& peer_group, std::optional<Plan>& plan, const ReachStep& reach,
                        bool is_wanted, Duration patience,
                        const std::function<bool(const Member&, const Plan&)>& has_done) {
  const Rank rank = reach.saver.rank;
  const bool is_late = plan && now() - plan->made > patience;
  // One that is far behind saves where it is.
  if (is_late && plan->told.insert(rank).second) {
    peer_group.is_in_step = false;
    return true;
  }
  bool is_done = true;
  for (auto& [other, member] : peer_group.members) {
    if (!plan || member.is_absent || has_done(member, *plan)) continue;
    is_done = is_late;
    if (!is_late) break;
    member.is_absent = other != rank;
    peer_group.is_in_step = false;
  }
  if (is_done && is_wanted) {
    // No other has been answered for this step yet.
    plan = Plan{reach.step, now(), reach.wanted.stop};
    for (const auto& [other, member] : peer_group.members) {
      if (other != rank && !member.is_absent)
        plan->step = std::max(plan->step, member.last.step + 1);
    }
  }
  return plan && reach.step >= plan->step && plan->told.insert(rank).second;
}

DueSaves CommonStep::handle(const ReachStep& reach) {
  PeerGroup& peer_group = peer_group_of(reach.saver);
  Member& self = peer_group.members[reach.saver.rank];
  self.last = reach;
  self.is_absent = false;

  // A snapshot takes the place of the last but one, so all must have the last before it begins.
  // One that has made no step yet has not said what it keeps.
  const auto has_snapshot = [](const Member& member, const Plan& plan) {
    return member.last.step > 0 && member.last.in_memory.value_or(plan.step) >= plan.step;
  };
  const auto is_past = [](const Member& member, const Plan& plan) {
    return plan.told.contains(member.last.saver.rank) && member.last.step > 0;
  };
  DueSaves due{.on_all_disks = reach.step};
  const Saves& wanted = reach.wanted;
  due.saves.snapshot =
      follow(peer_group, peer_group.snapshot, reach, wanted.snapshot, patience_, has_snapshot);
  due.saves.checkpoint =
      follow(peer_group, peer_group.checkpoint, reach, wanted.checkpoint, patience_, is_past);
  // A scheduler kills soon after it has asked.
  const Duration haste = std::min<Duration>(patience_, std::chrono::seconds(3));
  if (follow(peer_group, peer_group.stop, reach, wanted.stop != 0 && !peer_group.stop, haste,
             is_past))
    due.saves.stop = peer_group.stop.value().status;
  for (const auto& [rank, member] : peer_group.members) {
    if (rank == reach.saver.rank || (member.last.step > 0 && !member.last.on_disk)) continue;
    due.peers.push_back(rank);
    if (!member.is_absent)
      due.on_all_disks = std::min(due.on_all_disks, member.last.on_disk.value_or(0));
  }
  return due;
}

}  // namespace stretto::detail::inline actors
