// The coordinator of a job that Stretto has launched. It has one agent on each host start a
// generation of ranks, and hears from them how each rank ended. Once every agent is idle or lost,
// it starts the next generation or reports. Agents last as long as the job.
#pragma once

#include <functional>

#include "stretto/actors/coordinator/coordinator.hpp"

namespace stretto::detail::inline actors {

class ManagedCoordinator final : public Coordinator {
 public:
  using Accepts = control::ToCoordinator;
  /// Starts the agent of that number on that host, without waiting for it. It may throw Error.
  using StartAgent = std::function<void(int agent, const Host& host)>;

  /// Without `start_agent`, the agents must come by themselves.
  ManagedCoordinator(Job job, Console& console, Promise<JobResult> done,
                     StartAgent start_agent = {})
      : Coordinator(std::move(job), console, std::move(done)),
        start_agent_(std::move(start_agent)) {}

  using Coordinator::handle;
  Future<> handle(control::JobBarrier barrier) override;
  Future<> handle(control::Fail failure) override;
  std::optional<control::RankAssignment> handle(control::AskSuccessor question);
  Future<bool> handle(control::AwaitResize request);
  Future<> handle(control::ReadyToResize ready);
  void handle(const control::OfferHosts& offer);
  void handle(control::Stepped progress);
  void handle(control::Interrupt interrupt);
  void handle(control::RegisterAgent registration);
  void handle(control::NotStarted failure);
  void handle(control::Exited event);
  void handle(control::Frozen frozen);
  void handle(control::Idle idle);
  void handle(control::AgentExited event);
  void handle(const control::AgentStderr& output);

 private:
  /// Rank 0's open AwaitResize and ReadyToResize.
  struct ResizeWaits {
    /// Refuses them.
    ~ResizeWaits();

    Promise<bool> asked;
    Promise<> ready;
  };

  void start_ranks() override;
  control::JoinReply join_reply(Rank rank) override;
  void abort_ranks() override;
  void on_silence(Rank node, const std::string& what) override;
  void on_disconnect(Rank node, const std::string& reason) override;

  ActorRef<control::ToAgent> agent(int number) const;
  bool is_from_busy_agent() const;
  /// Does nothing if it has been started before.
  void start_agent(int number);
  void start_if_agents_are_ready();
  /// `what` completes "the agent on node1 ...".
  void lose_agent(int number, const std::string& what);
  void stop_ranks(control::Stop stop);
  void restart_or_finish();

  Duration uptime() const { return now() - began_.value(); }
  void look_around();
  std::string describe_status() const;

  // These are in resizing.cpp.

  /// Tries the hosts that are due, lets go of those that are not wanted, and asks for a resize.
  void follow_hosts();
  void consider_resize();
  void decline(HostAssignment hosts);
  /// Whether that agent has the state that the job would fall back on.
  bool is_fallback(int number) const;
  /// Loses the agent if it cannot be started.
  void try_agent(int number);

  // These are in independent_ranks.cpp.
  /// Null unless the rank is independent, and the job goes on.
  IndependentRank* fails_alone(Rank rank);
  bool are_only_independent_ranks_busy();
  /// Has its agent kill it after the grace. `what` completes "rank 2 (node1) ...".
  Future<> end_alone(Rank rank, std::string what, Duration grace);
  /// False if the exit is the job's affair.
  bool replace_after(const control::Exited& event);
  void dismiss(Rank rank, const std::string& why);
  void announce(const Succession& succession);

  StartAgent start_agent_;
  std::optional<TimePoint> began_;
  Timer next_look_;
  std::int64_t looks_at_ranks_ = 0;
  Timer stop_deadline_;
  std::optional<ResizeWaits> resize_waits_;
  /// The hosts that the job could not move to, and when it may try again.
  std::optional<std::pair<HostAssignment, TimePoint>> declined_;
  std::string last_failure_;
  /// For the latest successor of each independent rank.
  std::map<Rank, Timer> join_deadlines_;
};

}  // namespace stretto::detail::inline actors
