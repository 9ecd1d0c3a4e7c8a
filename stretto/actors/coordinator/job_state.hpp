// All that the coordinator knows of a job, as one value that wire::encode can write, and the
// decisions that follow from it. It sends nothing and keeps no time. `Job` is the job's fixed plan.
//
// A job is in one phase at a time, and `enter` allows only these transitions:
//
//   from        to          when                                  the coordinator then
//   ----------  ----------  ------------------------------------  ------------------------------
//   starting    running     every agent that is needed is there   has the agents start the ranks
//   starting    stopping    an agent fails, or a signal comes     concludes
//   running     diagnosing  a rank stalls or falls silent         collects the flight records
//   diagnosing  running     the records are in                    rewords the root cause
//   running     stopping    the root cause is settled, a signal   ends the ranks that are left
//   diagnosing  stopping      ends the job, the ranks are ready
//                             to resize, or no rank is left
//   stopping    starting    no rank is left, and it may retry     begins the next generation
//   stopping    finished    no rank is left, and it may not       prints the report
//
// A coordinator that takes over from another begins in `stopping`, whatever the phase was.
#pragma once

#include <optional>
#include <set>

#include "stretto/actors/coordinator/agent_table.hpp"
#include "stretto/actors/coordinator/generation.hpp"
#include "stretto/actors/coordinator/goodput.hpp"
#include "stretto/actors/coordinator/host_pool.hpp"
#include "stretto/actors/coordinator/host_roster.hpp"
#include "stretto/actors/coordinator/retries.hpp"
#include "stretto/actors/heartbeat.hpp"
#include "stretto/runtime/support/wire_fields.hpp"

namespace stretto::detail::inline actors {

enum class JobPhase : std::uint8_t { starting, running, diagnosing, stopping, finished };

enum class SignalResponse : std::uint8_t { ignore, ask_ranks_to_save, stop_with_grace, stop_now };

/// What follows a generation.
struct Conclusion {
  /// That of the job, or the failure that a restart mends. For a resize, it is none.
  JobResult result;
  /// The hosts of the next generation, if there is one.
  std::optional<HostAssignment> restart_on;
  /// For the job's events: the failure as it happened, and whether the job was stopped on purpose.
  std::optional<JobResult> failure;
  bool is_stop = false;
};

/// The generation before a resize, whose hosts keep its state until the next has two copies of
/// that.
struct Fallback {
  HostAssignment hosts;
  std::int64_t step = 0;
};

/// Hosts that the job could not move to.
struct Declined {
  HostAssignment hosts;
  /// How often in a row before, and the uptime at which it may try again.
  int failures = 0;
  Duration until{};
};

struct JobState {
  JobPhase phase = JobPhase::starting;
  Generation generation;
  AgentTable agents;
  HostPool host_pool;
  HostRoster roster;
  /// Whether the program saves for a resize when it is asked to.
  bool can_resize = false;
  std::optional<Fallback> fallback;
  std::optional<Declined> declined;
  Goodput goodput;
  std::string last_failure;
  FiredFaults fired_faults;
  Retries retries;
  LivenessTracker liveness;
  /// Agents that have started this generation's ranks, and are neither idle nor lost.
  std::set<int> busy_agents;
  /// Whether an agent has ever been told to start ranks.
  bool has_run = false;
  /// The result that the first signal gives the job, and the nodes that have had a signal.
  std::optional<JobResult> interruption;
  std::set<Rank> interrupted_nodes;
  /// Set when the job has finished.
  std::optional<JobResult> result;

  static JobState initial(const Job& job);

  /// Aborts if the table above has no such transition.
  void enter(JobPhase next);
  /// Enters `stopping`, unless the job is there already or has finished.
  void begin_stopping();
  bool is_ending() const { return phase == JobPhase::stopping || phase == JobPhase::finished; }

  /// Notes a signal that has reached that node, and says what to do about it.
  SignalResponse interrupt(int signal, Rank node);
  /// What is left of the hosts before a resize, if a failure now takes the job back to them.
  std::optional<HostAssignment> falls_back() const;
  std::optional<HostAssignment> hosts_after_failure() const;
  /// Those of these hosts that are left, if they have a whole snapshot and are enough for the job.
  std::optional<HostAssignment> survivors_of(const HostAssignment& before) const;
  bool may_retry(const Job& job, const JobResult& failure) const;
  /// Call it once no rank of this generation is left on any host that answers.
  Conclusion conclude(const Job& job) const;
  /// Enters `starting`, with a new generation on those hosts.
  void restart(const Job& job, const JobResult& failure, HostAssignment hosts);
  /// Notes that the job could not move to those hosts.
  void decline(HostAssignment hosts, Duration uptime);

  /// Its bytes, less what only this coordinator needs.
  std::string for_a_successor() const;
  /// What a successor goes on from. It is `stopping`, and every agent that had registered is busy.
  static JobState inherited(const std::string& bytes, const std::string& cause);
  /// What `stretto status` prints.
  std::string describe(Duration uptime) const;
};

}  // namespace stretto::detail::inline actors
