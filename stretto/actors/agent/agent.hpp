// The actor that runs one host's ranks: it starts and stops them, forwards their output and reports
// how they end. It decides nothing, and when it says that it is idle, no process of theirs is left.
// It says so once for each Start, and may then be given the next.
#pragma once

#include <set>
#include <vector>

#include "stretto/actors/agent/machine.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

class Agent : public Actor {
 public:
  using Accepts = control::ToAgent;

  /// Once the coordinator has gone, it sweeps the machine and fulfils `dismissed`.
  Agent(Machine& machine, Duration beat_interval, Promise<> dismissed)
      : machine_(machine), beat_interval_(beat_interval), dismissed_(std::move(dismissed)) {}

  void handle(control::Start start);
  void handle(control::Stop stop);
  void handle(control::Standby /*rest*/) { machine_.keep_snapshots(0); }
  void handle(control::Evict evict);

 private:
  void on_start() override;
  void on_peer_lost(Rank peer, const std::string& reason) override;

  Future<> start_ranks(control::Start start);
  Future<> watch(Rank rank, Future<Exit> exit);
  Future<> watch_for_freeze(Rank rank, Future<Exit> exit, Duration timeout);
  Future<> forward(Rank rank, Channel channel);
  void signal(int number);
  Future<> wind_up();

  Machine& machine_;
  Duration beat_interval_;
  Promise<> dismissed_;
  ActorRef<control::ToCoordinator> coordinator_;
  int running_ = 0;
  std::set<int> signals_sent_;
  /// The waits for this generation's output and exits.
  std::vector<Future<>> probe_jobs_;
  bool stopping_ = false;
  bool winding_up_ = false;
  Timer deadline_;
};

}  // namespace stretto::detail::inline actors
