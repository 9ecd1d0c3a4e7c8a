// One start of a job's ranks: where they run, how far each has come, and why they failed. It is a
// plain value, which sends nothing and keeps no time. A restart replaces it with a new one.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "stretto/actors/coordinator/join_check.hpp"
#include "stretto/actors/coordinator/root_cause.hpp"
#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

/// A rank that fails and is restarted alone.
struct IndependentRank {
  /// What its first process was started with.
  control::RankAssignment assignment;
  int restarts = 0;
  /// The failures of its own making in a row, with no process between them that lasted.
  int quick_failures = 0;
  TimePoint::duration started_at{};
  /// Why its process is ending, if that was known before its exit. It completes "rank 2 (b) ...".
  std::optional<std::string> failure;
  bool is_at_fault = false;
  /// Its next process has a node, and has not been started yet.
  bool awaits_start = false;
  /// It is not needed any more, and counts as being at every barrier.
  bool is_dismissed = false;
};

struct Generation {
  RankMap rank_map;
  RootCause root_cause;
  /// How many generations before this one have failed or been resized after they had started.
  int restarts = 0;
  /// The network interface of each host. Empty until the agents are told to start the ranks.
  std::vector<std::string> interfaces;

  std::set<Rank> joined;
  JoinCheck join_check;
  /// Its ranks cannot work together, which no restart would mend.
  bool is_incompatible = false;
  /// The first rank that exited without joining.
  std::optional<Rank> never_joined;
  /// The ranks that wait in the present barrier. Joining is the first, and leaving takes two more.
  std::set<Rank> at_barrier;
  int barriers_passed = 0;
  std::map<Rank, IndependentRank> independent;
  /// The ranks that have come to the last barrier, and are free to exit.
  std::set<Rank> left;
  int disconnected = 0;

  /// Its ranks will save and stop by themselves if they are told of a signal.
  bool stops_gracefully = false;
  /// The ranks that have said that the job stops on purpose, and what the first of them said.
  std::set<Rank> stopped_ranks;
  JobResult stop_result;
  /// The hosts that its ranks have been asked to make way for, and the step that they have saved.
  std::optional<HostAssignment> resize;
  std::optional<std::int64_t> resized_after;
  /// One of its agents has been lost, or its coordinator.
  bool has_lost_host = false;
  /// The slot of one of its ranks is not to be used again.
  bool has_lost_slot = false;

  /// Returns what each host's agent is to start. `facts` are by agent. Throws UsageError.
  std::vector<control::Start> start(const Job& job, const std::vector<HostFacts>& facts);
  bool has_started() const { return !interfaces.empty(); }

  void join(Rank rank, Profile profile);
  /// Returns true, and begins the next barrier, if all ranks have come to this one.
  bool pass_barrier();
  /// Null unless the rank is independent.
  IndependentRank* find_independent(Rank rank);
  /// Forgets how far an independent rank had come, and gives it a new node.
  void replace(Rank rank);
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
