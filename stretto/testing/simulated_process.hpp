// One rank's process in a simulated job. As a real one has two threads, it has two of the
// simulator's nodes: one for its connection to the coordinator, and one for the user's actors.
#pragma once

#include "stretto/actors/faults/cuttable_link.hpp"
#include "stretto/actors/faults/trigger.hpp"
#include "stretto/actors/rank/membership.hpp"
#include "stretto/testing.hpp"
#include "stretto/transports/sim/simulation.hpp"

namespace stretto::detail::inline test_jobs {

/// The first `control_nodes` of the simulation's nodes carry control messages, and as many more
/// carry data.
struct SimulatedSetting {
  Simulation& simulation;
  int control_nodes = 0;
  Duration heartbeat_timeout{};
  const std::function<Future<>(testing::SimulatedRank&)>& body;
};

/// A System on one of the control nodes.
struct SimulatedControl {
  SimulatedControl(const SimulatedSetting& setting, Rank node);

  CuttableLink link;
  System system;
};

class SimulatedProcess final : public testing::SimulatedRank {
 public:
  SimulatedProcess(const SimulatedSetting& setting, Rank node);

  Future<Exit> exited() const { return exit_.future(); }
  /// Only the first call counts.
  void end(Exit exit);

  Rank rank() const override { return job_.position.rank; }
  int size() const override { return job_.position.size; }
  int restarts() const override { return job_.restarts; }
  System& actors() override { return *actors_; }
  Future<> step(std::int64_t number) override;
  Future<> sleep(Duration delay) override;

 private:
  Future<> live();
  Future<> work();
  Future<> inject(Fault fault);
  void cut_link();
  void expect_progress(Duration delay = {});

  const SimulatedSetting& setting_;
  const Rank node_;
  const Rank data_node_;
  SimulatedControl control_;
  Membership membership_;
  Trigger trigger_;
  control::JoinReply job_;
  std::unique_ptr<Transport> data_link_;
  std::optional<System> actors_;
  Promise<Exit> exit_;
  Timer stall_;
  Scope users_;
  Scope own_;
};

}  // namespace stretto::detail::inline test_jobs
