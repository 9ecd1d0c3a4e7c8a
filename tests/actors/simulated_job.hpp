// The real coordinator, agents and memberships of a job, on the simulator's nodes. Only processes
// and the console are played.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "stretto/actors/coordinator.hpp"
#include "stretto/actors/membership.hpp"
#include "stretto/transports/sim/simulation.hpp"

namespace stretto::detail {

struct RecordingConsole : Console {
  Future<> print(control::Channel channel, std::string text) override {
    (channel == control::Channel::out ? out : err) += text;
    return written;
  }
  void log(Rank rank, std::string bytes) override { logs[rank] += bytes; }

  std::string out;
  std::string err;
  std::map<Rank, std::string> logs;
  Future<> written;
};

class SimulatedJob {
 public:
  struct Process {
    Command command;
    Promise<control::Exit> exit;
    std::unique_ptr<System> system;
    std::unique_ptr<Membership> membership;
    bool gave_up = false;
  };

  /// Runs until every rank has been started.
  SimulatedJob(std::uint64_t seed, const Job& job);
  ~SimulatedJob();

  Future<control::Welcome> join(Rank rank);
  void join_all();
  /// Ends the rank's process, unless it has ended.
  void end(Rank rank, control::Exit exit);
  void interrupt(int signal);
  bool is_done() const { return done_.future().ready(); }
  JobResult finish() { return simulation.run_until(done_.future()); }
  int running() const;

  Roster roster;
  Simulation simulation;
  RecordingConsole console;
  std::map<Rank, Process> ranks;

 private:
  class PlayedMachine;

  std::unique_ptr<System> make_system(Rank node);

  Duration beat_interval_;
  Promise<JobResult> done_;
  std::vector<std::unique_ptr<PlayedMachine>> machines_;
  std::vector<std::unique_ptr<System>> systems_;
  ActorRef<Coordinator> coordinator_;
};

}  // namespace stretto::detail
