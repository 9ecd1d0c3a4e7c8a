// The coordinator of a job that Stretto has launched. It has one agent on each host start a
// generation of ranks, and hears from them how each rank ended. Once every agent is idle or lost,
// it starts the next generation or reports. Agents last as long as the job.
#pragma once

#include <functional>

#include "stretto/actors/coordinator/coordinator.hpp"
#include "stretto/actors/failover/replicator.hpp"

namespace stretto::detail::inline actors {

class ManagedCoordinator final : public Coordinator {
 public:
  using Accepts = control::ToCoordinator;
  /// Starts the agent of that number on that host, without waiting for it. It may throw Error.
  using StartAgent = std::function<void(int agent, const Host& host)>;

  /// What the coordinator of a detached job is told.
  struct Tenure {
    /// A successor's is what its Candidate has won. The first coordinator's has only a `plan`.
    control::Replica replica;
    /// The host that this coordinator runs on.
    Host seat;
  };

  /// Without `start_agent`, the agents must come by themselves.
  ManagedCoordinator(Job job, Console& console, Promise<JobResult> done,
                     StartAgent start_agent = {}, Tenure tenure = {});

  using Coordinator::handle;
  Future<> handle(control::JobBarrier barrier) override;
  Future<> handle(control::Fail failure) override;
  std::optional<control::RankAssignment> handle(control::AskSuccessor question);
  Future<> handle(control::Settle request);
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
  void avoid(const Outage& outage) override;
  Future<> commit_result() override;

  /// Messages to agents keep their order. In a detached job they wait for a commit of the state.
  template <class Message>
  void tell(int number, Message message) {
    const auto agent = find<control::ToAgent>(RankMap::node_of_agent(number), control::agent_name);
    once_committed([agent, message = std::move(message)] { agent.send(message); });
  }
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

  // These are in failover.cpp.
  void start_replicating();
  void take_over();
  void once_committed(std::function<void()> action);
  void fill(control::Replica& replica) const;
  Future<> step_down(std::vector<std::string> silent_hosts);

  // These are in resizing.cpp.

  /// Tries the hosts that are due, lets go of those that are not wanted, and asks for a resize.
  void follow_hosts();
  void consider_resize();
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
  Tenure tenure_;
  ActorRef<Replicator> replicator_;
  std::optional<TimePoint> began_;
  Timer next_look_;
  std::int64_t looks_at_ranks_ = 0;
  Timer stop_deadline_;
  std::optional<ResizeWaits> resize_waits_;
  /// For the latest successor of each independent rank.
  std::map<Rank, Timer> join_deadlines_;
};

}  // namespace stretto::detail::inline actors
