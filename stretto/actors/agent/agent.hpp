// The actor that runs one host's ranks: it starts and stops them, forwards their output and reports
// how they end. All decisions are the coordinator's. The agent sends Idle once for each Start, when
// no process of those ranks is left, and may then be given the next Start.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "stretto/actors/agent/machine.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

/// Why an agent serves its coordinator no more.
enum class Parting : std::uint8_t { evicted, orphaned };

class Agent : public Actor {
 public:
  using Accepts = control::ToAgent;

  /// When it is evicted or loses the coordinator, it kills the ranks and fulfils `parted`.
  Agent(Machine& machine, Duration beat_interval, Promise<Parting> parted = {})
      : machine_(machine), beat_interval_(beat_interval), parted_(std::move(parted)) {}

  void handle(control::Start start);
  void handle(control::Stop stop);
  void handle(control::Kill kill);
  void handle(control::Standby /*standby*/) { machine_.keep_snapshots(0); }
  void handle(control::Evict /*evict*/) { part(Parting::evicted); }

 private:
  void on_start() override;
  void on_peer_lost(Rank peer, const std::string& reason) override;

  Future<> start_ranks();
  void start_rank(const control::RankAssignment& assigned);
  void report_not_started(const Error& error);
  /// Clears away what an independent rank has left, and starts its successor if it has one.
  Future<> replace(Rank rank, Future<> output);
  Future<> watch(control::RankAssignment assigned, Future<Exit> exit, Future<> output);
  Future<> watch_for_freeze(Rank rank, Future<Exit> exit, Duration timeout);
  Future<> forward(Rank rank, Channel channel);
  void signal(int number);
  Future<> clean_up();
  void part(Parting why);

  Machine& machine_;
  Duration beat_interval_;
  Promise<Parting> parted_;
  ActorRef<control::ToCoordinator> coordinator_;
  control::Start start_;
  /// The node of each rank's latest process.
  std::map<Rank, Rank> nodes_;
  int running_ = 0;
  std::set<int> signals_sent_;
  /// The waits for this generation's output and exits.
  std::vector<Future<>> rank_waits_;
  bool stopping_ = false;
  bool cleaning_up_ = false;
  Timer deadline_;
};

}  // namespace stretto::detail::inline actors
