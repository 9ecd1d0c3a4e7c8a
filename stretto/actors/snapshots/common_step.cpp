#include "stretto/actors/snapshots/common_step.hpp"

#include <algorithm>

namespace stretto::detail::inline actors {

CommonStep::CheckpointerGroup& CommonStep::group_of(const CheckpointerId& checkpointer) {
  if (checkpointer.restarts < restarts_) throw Refusal("the job has gone on without this rank");
  if (std::exchange(restarts_, checkpointer.restarts) < checkpointer.restarts) {
    for (auto& [ordinal, group] : std::exchange(groups_, {})) {
      for (const auto& [rank, member] : group.members) aligned_before_[ordinal].insert(rank);
      if (!group.is_aligned) aligned_before_.erase(ordinal);
      for (const auto& [rank, offered] : group.offers) offered.fulfil();
    }
  }
  return groups_[checkpointer.ordinal];
}

Future<AgreedStep> CommonStep::handle(OfferSteps offer) {
  const CheckpointerId checkpointer = offer.checkpointer;
  std::set<Rank> peers(offer.peers.begin(), offer.peers.end());
  group_of(checkpointer).members[checkpointer.rank] = {
      .offered = {offer.steps.begin(), offer.steps.end()}, .every_steps = offer.every_steps};
  for (const auto& [rank, member] : group_of(checkpointer).members) {
    if (member.every_steps != offer.every_steps) group_of(checkpointer).is_aligned = false;
  }
  group_of(checkpointer).offers[checkpointer.rank].fulfil();
  const std::set<Rank> before = aligned_before_[checkpointer.ordinal];
  peers.insert(before.begin(), before.end());
  std::vector<Future<>> offers;
  offers.reserve(peers.size());
  for (const Rank peer : peers) offers.push_back(group_of(checkpointer).offers[peer].future());
  const Promise<> over;
  when_all(offers).on_ready([over] { over.fulfil(); });
  const Timer timeout = after(timeout_, [over] { over.fulfil(); });
  co_await over.future();

  CheckpointerGroup& group = group_of(checkpointer);
  const std::set<std::int64_t>& own = group.members.at(checkpointer.rank).offered;
  std::set<std::int64_t> common = own;
  bool is_alone = true;
  bool has_blank_peer = false;
  for (const Rank peer : peers) {
    if (peer == checkpointer.rank || !group.members.contains(peer)) continue;
    const std::set<std::int64_t>& offered = group.members.at(peer).offered;
    std::erase_if(common, [&](std::int64_t step) { return !offered.contains(step); });
    is_alone = false;
    has_blank_peer = has_blank_peer || offered.empty();
  }
  if (is_alone || own.empty()) co_return AgreedStep{};
  if (!common.empty()) co_return AgreedStep{*common.rbegin()};
  // Once all have had a checkpoint, having none in common means that some were lost or removed.
  if (offer.was_on_all_disks == 0 && (has_blank_peer || before.contains(checkpointer.rank))) {
    co_return AgreedStep{
        0, "the job's checkpointers have not yet saved a step in common, so all start over"};
  }
  group.is_aligned = false;
  co_return AgreedStep{
      .warning = "the job's checkpointers have no step in common, so each goes on from its own"};
}

bool CommonStep::advance_plan(
    CheckpointerGroup& group, std::optional<PlannedSave>& plan, const ReachStep& reach,
    bool is_wanted, Duration timeout,
    const std::function<bool(const Member&, const PlannedSave&)>& has_done) {
  const Rank rank = reach.checkpointer.rank;
  const bool is_late = plan && now() - plan->made > timeout;
  // A checkpointer that is far behind saves at the step that it has reached.
  if (is_late && plan->told.insert(rank).second) {
    group.is_aligned = false;
    return true;
  }
  bool is_done = true;
  for (auto& [other, member] : group.members) {
    if (!plan || member.is_absent || has_done(member, *plan)) continue;
    is_done = is_late;
    if (!is_late) break;
    member.is_absent = other != rank;
    group.is_aligned = false;
  }
  if (is_done && is_wanted) {
    // Choose the first step for which no other member has had its answer yet.
    plan = PlannedSave{reach.step, now(), reach.wanted.stop};
    for (const auto& [other, member] : group.members) {
      if (other != rank && !member.is_absent)
        plan->step = std::max(plan->step, member.last.step + 1);
    }
  }
  return plan && reach.step >= plan->step && plan->told.insert(rank).second;
}

DueSaves CommonStep::handle(const ReachStep& reach) {
  CheckpointerGroup& group = group_of(reach.checkpointer);
  Member& self = group.members[reach.checkpointer.rank];
  self.last = reach;
  self.is_absent = false;

  // A snapshot overwrites the last but one, so all members must have the last before the next
  // begins. A member that has taken no step has not yet said what it keeps.
  const auto has_snapshot = [](const Member& member, const PlannedSave& plan) {
    return member.last.step > 0 && member.last.in_memory.value_or(plan.step) >= plan.step;
  };
  const auto is_past = [](const Member& member, const PlannedSave& plan) {
    return plan.told.contains(member.last.checkpointer.rank) && member.last.step > 0;
  };
  DueSaves due{.on_all_disks = reach.step};
  const Saves& wanted = reach.wanted;
  due.saves.snapshot =
      advance_plan(group, group.snapshot, reach, wanted.snapshot, timeout_, has_snapshot);
  due.saves.checkpoint =
      advance_plan(group, group.checkpoint, reach, wanted.checkpoint, timeout_, is_past);
  // A scheduler kills the job soon after it has asked it to stop, so this timeout is short.
  const Duration stop_timeout = std::min<Duration>(timeout_, std::chrono::seconds(3));
  if (advance_plan(group, group.stop, reach, wanted.stop != 0 && !group.stop, stop_timeout,
                   is_past))
    due.saves.stop = group.stop.value().status;
  for (const auto& [rank, member] : group.members) {
    if (rank == reach.checkpointer.rank || (member.last.step > 0 && !member.last.on_disk)) continue;
    due.peers.push_back(rank);
    if (!member.is_absent)
      due.on_all_disks = std::min(due.on_all_disks, member.last.on_disk.value_or(0));
  }
  return due;
}

}  // namespace stretto::detail::inline actors
