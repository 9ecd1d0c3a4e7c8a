// The actor that runs a job. It has the agents start a generation of ranks, watches them all, and
// ends them all on the first failure. Once every agent is idle or lost, it starts the next
// generation or reports. Agents last as long as the job; each rank has a node's number that no
// other ever gets, so one of an earlier generation is known, and changes nothing.
// A job of external ranks has no agents: its ranks end themselves when told, and it is done once
// they have.
#pragma once

#include <functional>
#include <memory>
#include <set>

#include "stretto/actors/coordinator/address_book.hpp"
#include "stretto/actors/coordinator/agent_table.hpp"
#include "stretto/actors/coordinator/generation.hpp"
#include "stretto/actors/coordinator/host_pool.hpp"
#include "stretto/actors/coordinator/retries.hpp"
#include "stretto/actors/diagnosis/stall_diagnoser.hpp"
#include "stretto/actors/faults/injector.hpp"
#include "stretto/actors/heartbeat.hpp"
#include "stretto/actors/printer.hpp"

namespace stretto::detail::inline actors {

class Coordinator : public Actor {
 public:
  using Accepts = control::ToCoordinator;
  /// Starts the agent of that host of the job's pool, without waiting for it. It may throw Error.
  using StartAgent = std::function<void(int agent)>;

  /// Fulfils `done` once it has printed its report. Without `summon`, agents come by themselves.
  Coordinator(Job job, Console& console, Promise<JobResult> done, StartAgent start_agent = {});

  void handle(control::Beat beat);
  void handle(control::Interrupt interrupt);
  void handle(control::RegisterAgent register_agent);
  void handle(control::NotStarted failure);
  void handle(control::Exited event);
  void handle(control::Frozen frozen);
  void handle(control::Idle idle);
  Future<control::JoinReply> handle(control::Join join);
  Future<> handle(control::JobBarrier barrier);
  Future<> handle(control::Fail failure);
  void handle(control::Committed progress);
  Future<int> handle(control::AwaitStopSignal await_stop_signal);
  void handle(const control::Stopped& stop);
  void handle(control::AgentExited event);
  void handle(const control::AgentStderr& said);

 private:
  void on_start() override;
  void on_peer_lost(Rank node, const std::string& reason) override;

  RootCause& root_cause() { return generation_->root_cause(); }
  /// Nothing if that node is a rank or the coordinator.
  std::optional<int> agent_at(Rank node) const;
  /// Refuses the request of a rank of an earlier generation.
  Rank sending_rank() const;
  ActorRef<control::ToAgent> agent(int number) const;
  void evict(Rank node);

  void begin(HostAssignment assignment, Rank first_node, int restarts);
  void start_ranks();
  void tick();
  void blame_silence(Rank rank, const std::string& what);
  Future<> diagnose(std::optional<Rank> silent);
  void lose_agent(int number, const std::string& what);
  void review();
  void abort();
  Future<> abort_external_ranks();
  void stop_ranks(control::Stop stop);
  bool may_retry(const JobResult& failure) const;
  void conclude();
  void restart(const JobResult& failure, HostAssignment assignment);
  Future<> finish(JobResult result);

  Job job_;
  Console& console_;
  Promise<JobResult> done_;
  StartAgent start_agent_;
  AgentTable agent_table_;
  HostPool host_pool_;
  Retries retries_;
  LivenessTracker liveness_tracker_;
  ActorRef<Printer> printer_;
  ActorRef<AddressBook> address_book_;
  ActorRef<Injector> injector_;
  ActorRef<StallDiagnoser> diagnoser_;

  RankMap rank_map_;
  std::unique_ptr<Generation> generation_;
  /// Agents that have started this generation's ranks, and are neither idle nor lost.
  std::set<int> busy_;
  /// Until it is ready, the ranks are being asked where they are, and must be left alive.
  Future<> diagnosis_;
  /// Whether any rank has ever been started.
  bool has_run_ = false;
  /// What the first signal makes of the job, and the nodes that have had one.
  std::optional<JobResult> interruption_;
  std::set<Rank> interrupted_;
  std::optional<JobResult> result_;

  Timer tick_;
  std::optional<Timer> join_deadline_;
  std::optional<Timer> suspicion_;
  Timer stop_deadline_;
};

}  // namespace stretto::detail::inline actors
