// The actor that runs a job. It has the agents start the ranks, lets the ranks meet, watches them
// all, and ends them all on the first failure. It is done when every agent is idle or lost.
#pragma once

#include <set>
#include <vector>

#include "stretto/actors/faults/injector.hpp"
#include "stretto/actors/heartbeat.hpp"
#include "stretto/actors/host_setup.hpp"
#include "stretto/actors/muster.hpp"
#include "stretto/actors/printer.hpp"
#include "stretto/actors/roster.hpp"
#include "stretto/actors/verdict.hpp"

namespace stretto::detail {

class Coordinator : public Actor {
 public:
  using Accepts = control::ToCoordinator;

  /// Fulfils `done` once it has printed its report.
  Coordinator(Job job, Console& console, Promise<JobResult> done);

  void handle(control::Beat beat);
  void handle(control::Interrupt interrupt);
  void handle(control::Enlist enlist);
  void handle(control::NotStarted failure);
  void handle(control::Exited event);
  void handle(control::Idle idle);
  Future<control::Welcome> handle(control::Join join);
  Future<> handle(control::Meet meet);
  void handle(control::Fail failure);
  void handle(control::AgentExited event);
  void handle(const control::AgentSaid& said);

 private:
  void on_start() override;
  void on_peer_lost(Rank node, const std::string& reason) override;

  Rank sending_rank() const { return roster_.rank_at(sender()).value(); }
  bool all_joined() const { return std::ssize(joined_) == roster_.size(); }
  void start_ranks();
  Future<> gather();
  void tick();
  void lose_agent(int host, const std::string& what);
  void retire_agent(int host);
  void review();
  void abort();
  void stop_ranks(control::Stop stop);
  Future<> finish();

  Job job_;
  Roster roster_;
  Muster muster_;
  Console& console_;
  Promise<JobResult> done_;
  Verdict verdict_;
  Vigil vigil_;
  ActorRef<Printer> printer_;
  ActorRef<Injector> injector_;

  /// One for each host, once the ranks have been started.
  std::vector<HostSetup> setups_;
  /// Hosts whose agent is neither idle nor lost.
  std::set<int> busy_;
  std::set<Rank> joined_;
  std::set<Rank> left_;
  /// The first rank that ended well without joining.
  std::optional<Rank> absentee_;
  Promise<> meeting_;
  int present_ = 0;
  /// Nodes that have had a signal.
  std::set<Rank> interrupted_;
  bool ending_ = false;

  Timer tick_;
  Timer join_deadline_;
  std::optional<Timer> suspicion_;
  Timer last_deadline_;
};

}  // namespace stretto::detail
