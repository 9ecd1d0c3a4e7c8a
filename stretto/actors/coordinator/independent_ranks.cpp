// The part of ManagedCoordinator for ranks that fail and are restarted alone. Such a rank is ended
// by its agent, which reports the exit and then asks for a successor. The other ranks hear of the
// exit, and of the successor's number, in one message.
#include <algorithm>
#include <csignal>
#include <ranges>

#include <fmt/format.h>

#include "stretto/actors/coordinator/managed_coordinator.hpp"

namespace stretto::detail::inline actors {

using namespace control;

namespace {

/// A process that has lasted this long shows that the program can run.
constexpr Duration proof_of_health = std::chrono::minutes(1);
constexpr int least_quick_restarts = 3;
/// Once the ranks are past this many barriers, they have all ended their programs.
constexpr int barriers_to_the_end = 2;

}  // namespace

IndependentRank* ManagedCoordinator::fails_alone(Rank rank) {
  return state_.is_ending() ? nullptr : generation().find_independent(rank);
}

Future<> ManagedCoordinator::handle(Fail failure) {
  const Rank rank = sending_rank();
  IndependentRank* own = fails_alone(rank);
  if (!own || failure.blame == Blame::usage) return Coordinator::handle(std::move(failure));
  own->is_at_fault |= !own->failure && failure.blame != Blame::peer;
  supervise(end_alone(rank, "failed: " + failure.message, failure_grace));
  return {};
}

// Only ranks with a Checkpointer stop when they are asked to, so the others are ended then.
Future<> ManagedCoordinator::handle(JobBarrier barrier) {
  Future<> passed = Coordinator::handle(barrier);
  const Generation& all = generation();
  const auto is_waiting = [&](Rank rank) { return all.at_barrier.contains(rank); };
  if (all.independent.empty() || all.stopped_ranks.empty() || !are_only_independent_ranks_busy()) {
    return passed;
  }
  for (const auto& [rank, own] : all.independent) {
    if (is_waiting(rank) || own.is_dismissed || all.barriers_passed >= barriers_to_the_end)
      continue;
    dismiss(rank, "was stopped with the job");
    supervise(end_alone(rank, "", {}));
  }
  open_barrier();
  return passed;
}

bool ManagedCoordinator::are_only_independent_ranks_busy() {
  return std::ranges::all_of(std::views::iota(0, rank_map().size()), [this](Rank rank) {
    return generation().at_barrier.contains(rank) || generation().independent.contains(rank);
  });
}

Future<> ManagedCoordinator::end_alone(Rank rank, std::string what, Duration grace) {
  IndependentRank& own = generation().independent.at(rank);
  if (!own.failure) own.failure = std::move(what);
  const Kill kill{rank, rank_map().node_of_rank(rank)};
  const int agent = rank_map().agents()[rank_map().host_of(rank)];
  co_await sleep(grace);
  tell(agent, kill);
}

bool ManagedCoordinator::replace_after(const Exited& event) {
  const Rank rank = event.rank;
  IndependentRank* own = fails_alone(rank);
  if (!own) return false;
  if (own->is_dismissed) return true;
  const bool is_orderly = event.exit.signal == 0 && event.exit.status == 0 && !own->failure;
  const bool has_left = generation().left.contains(rank);
  if (root_cause().is_suspected() ||
      (is_orderly && (has_left || !generation().joined.contains(rank))))
    return false;
  const std::string what =
      own->failure.value_or(describe(event.exit) + (is_orderly ? " without leaving the job" : ""));
  if (generation().barriers_passed >= barriers_to_the_end) {
    if (own->is_at_fault) {
      generation().blame(rank, what);
      return true;
    }
    const std::string report = fmt::format("{} {}", rank_map().describe(rank), what);
    printer_.send(Printer::Notice{report + ", as the job was ending", failure_event({1, report})});
    dismiss(rank, what);
    open_barrier();
    return true;
  }

  // A kill comes from outside, and says nothing about the program. But the job must not wait for
  // ever for one that is always killed, as for lack of memory.
  const bool is_awaited = !generation().joined.contains(rank) || are_only_independent_ranks_busy();
  const bool is_killed =
      (event.exit.signal == SIGKILL || event.exit.signal == SIGTERM) && !is_awaited;
  const Duration clock = now().time_since_epoch();
  if (clock - std::exchange(own->started_at, clock) >= proof_of_health) own->quick_failures = 0;
  const int limit = std::max(job_.max_restarts, least_quick_restarts);
  if ((own->is_at_fault || !is_killed) && ++own->quick_failures > limit) {
    generation().blame(rank, fmt::format("{}; gave up after {} restarts in a row", what, limit));
    return true;
  }

  const std::string report = fmt::format("{} {}", rank_map().describe(rank), what);
  generation().replace(rank);
  console_.record(failure_event({1, report}));
  printer_.send(
      Printer::Notice{report + "; restarting it alone", replace_event(rank, own->restarts)});
  announce({rank, rank_map().processes().at(rank), what});
  return true;
}

std::optional<RankAssignment> ManagedCoordinator::handle(AskSuccessor question) {
  IndependentRank* own = is_from_busy_agent() ? fails_alone(question.rank) : nullptr;
  if (!own || !std::exchange(own->awaits_start, false) || own->is_dismissed) return std::nullopt;
  const Rank rank = question.rank;
  join_deadlines_[rank] = after(job_.stall_timeout, [this, rank, node = own->assignment.node] {
    if (rank_map().rank_at(node) != rank || generation().joined.contains(rank) ||
        !fails_alone(rank))
      return;
    fails_alone(rank)->is_at_fault = true;
    supervise(end_alone(rank,
                        fmt::format("has not joined in {:g} s; see --stall-timeout",
                                    to_seconds(job_.stall_timeout)),
                        {}));
  });
  return own->assignment;
}

void ManagedCoordinator::dismiss(Rank rank, const std::string& why) {
  generation().independent.at(rank).is_dismissed = true;
  announce({rank, std::nullopt, why});
}

void ManagedCoordinator::announce(const Succession& succession) {
  for (Rank rank = 0; rank < rank_map().size(); ++rank) {
    if (rank == succession.rank) continue;
    find<ToRank>(rank_map().node_of_rank(rank), rank_name).send(succession);
  }
}

}  // namespace stretto::detail::inline actors
