// The real coordinator, agents and memberships of a job, on the simulator's nodes. Only processes
// and the console are played.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "stretto/actors/coordinator/managed_coordinator.hpp"
#include "stretto/actors/external/external_coordinator.hpp"
#include "stretto/actors/rank/membership.hpp"
#include "stretto/transports/sim/simulation.hpp"

namespace stretto::detail {

struct RecordingConsole : Console {
  Future<> print(Channel channel, std::string text) override {
    (channel == Channel::out ? out : err) += text;
    return written;
  }
  void log(Rank rank, std::string bytes) override { logs[rank] += bytes; }

  std::string out;
  std::string err;
  std::map<Rank, std::string> logs;
  Future<> written;
};

/// All that has been sent between nodes.
struct ControlTraffic {
  std::size_t packets = 0;
  std::size_t bytes = 0;
};

class Meter final : public Transport {
 public:
  Meter(Transport& wire, ControlTraffic& traffic) : wire_(wire), traffic_(traffic) {}

  void attach(Receiver* receiver) override { wire_.attach(receiver); }
  void post(Rank to, Packet packet) override {
    ++traffic_.packets;
    traffic_.bytes += packet.bytes.size();
    wire_.post(to, std::move(packet));
  }
  Future<> flush() override { return wire_.flush(); }

 private:
  Transport& wire_;
  ControlTraffic& traffic_;
};

class SimulatedJob {
 public:
  struct Process {
    Command command;
    Profile profile;
    Promise<Exit> exit;
    std::unique_ptr<System> system;
    std::unique_ptr<Membership> membership;
    bool gave_up = false;
    /// What it has printed, as an external rank.
    std::string report;
  };

  /// Runs until every rank has been started.
  SimulatedJob(std::uint64_t seed, const Job& job, bool has_external_ranks = false);
  ~SimulatedJob();

  Future<control::JoinReply> join(Rank rank);
  void join_all();
  /// Ends the rank's process, unless it has ended.
  void end(Rank rank, Exit exit);
  void interrupt(int signal);
  bool is_done() const { return done_.future().ready(); }
  JobResult finish() { return simulation.run_until(done_.future()); }
  int running() const;

  RankMap rank_map;
  Simulation simulation;
  ControlTraffic traffic;
  std::deque<Meter> meters;
  RecordingConsole console;
  std::map<Rank, Process> ranks;
  /// One that has been killed is still giving back its memory, on every host.
  bool has_dying_process = false;

 private:
  class PlayedMachine;

  std::unique_ptr<System> make_system(Rank node);

  Duration beat_interval_;
  /// Only in a job of external ranks.
  std::optional<Duration> external_rank_timeout_;
  Promise<JobResult> done_;
  std::vector<std::unique_ptr<PlayedMachine>> machines_;
  std::vector<std::unique_ptr<System>> systems_;
  ActorRef<ManagedCoordinator> coordinator_;
};

}  // namespace stretto::detail
