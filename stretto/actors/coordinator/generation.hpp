// One start of a job's ranks: where they run, how far each has come, and why they failed. It is a
// plain value, which sends nothing and keeps no time. A restart replaces it with a new one.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "stretto/actors/coordinator/join_check.hpp"
#include "stretto/actors/coordinator/root_cause.hpp"
#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

struct Generation {
  RankMap rank_map;
  RootCause root_cause;
  /// How many generations before this one have failed after they had started.
  int restarts = 0;
  /// The network interface of each host. Empty until the agents are told to start the ranks.
  std::vector<std::string> interfaces;

  std::set<Rank> joined;
  JoinCheck join_check;
  /// Its ranks cannot work together, which no restart would mend.
  bool is_incompatible = false;
  /// The first rank that exited without joining.
  std::optional<Rank> never_joined;
  /// How many ranks wait in the present barrier. Joining is the first barrier.
  int at_barrier = 0;
  /// The ranks that have come to the last barrier, and are free to exit.
  std::set<Rank> left;
  int disconnected = 0;

  /// Its ranks will save and stop by themselves if they are told of a signal.
  bool stops_gracefully = false;
  /// The ranks that have said that the job stops on purpose, and what the first of them said.
  std::set<Rank> stopped_ranks;
  JobResult stop_result;

  /// Returns what each host's agent is to start. `facts` are by agent. Throws UsageError.
  std::vector<control::Start> start(const Job& job, const std::vector<HostFacts>& facts);
  bool has_started() const { return !interfaces.empty(); }

  void join(Rank rank, Profile profile);
  /// Counts one more rank into the barrier. Returns true if they may now all pass.
  bool arrive_at_barrier();
  void exit(const control::Exited& event);
  void disconnect(Rank rank);
  void stop(Rank rank, const control::Stopped& stop);
  /// `what` completes "rank 2 (node1) ...". Returns true if that is now the root cause.
  bool blame(Rank rank, const std::string& what) { return root_cause.blame(rank_map, rank, what); }

  /// The first rank that has not joined, if any.
  std::optional<Rank> late_rank() const;
  /// Whether its ranks would hear an Abort.
  bool is_listening() const { return !late_rank() && std::ssize(left) < rank_map.size(); }
  bool have_all_disconnected() const { return disconnected >= std::ssize(joined); }
  /// The result of a stop on purpose, unless the job failed before every rank had announced it.
  std::optional<JobResult> planned_stop() const;
};

}  // namespace stretto::detail::inline actors
