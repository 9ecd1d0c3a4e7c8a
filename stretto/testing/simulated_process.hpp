// One rank's process in a simulated job, with a real RankRuntime in it. As a real one has two
// loops, it has two of the simulator's nodes: one for its connection to the coordinator, and one
// for data.
#pragma once

#include <functional>

#include "stretto/actors/protocol.hpp"
#include "stretto/tensors/world.hpp"
#include "stretto/transports/sim/sim_threads.hpp"
#include "stretto/transports/sim/simulation.hpp"

namespace stretto::detail::inline test_jobs {

/// The first `control_nodes` of the simulation's nodes carry control messages, and as many more
/// carry data.
struct SimulatedSetting {
  /// Of the control node with that number.
  std::unique_ptr<Transport> control_link(Rank node) const;
  Duration link_timeout() const { return 2 * heartbeat_timeout; }

  Simulation& simulation;
  int control_nodes = 0;
  Duration heartbeat_timeout{};
  const std::function<void(World&)>& body;
};

class SimulatedProcess {
 public:
  SimulatedProcess(const SimulatedSetting& setting, Rank node);

  Future<Exit> exited() const { return exit_.future(); }
  /// Only the first call counts.
  void end(Exit exit);
  void unwind() { threads_.unwind(); }
  TimePoint last_activity() const { return threads_.last_activity(); }

 private:
  class Surroundings;

  void live();

  const SimulatedSetting& setting_;
  const Rank node_;
  const Rank data_node_;
  Promise<Exit> exit_;
  /// This process's own, except while one of its threads runs.
  at::Generator generator_;
  SimThreads threads_;
};

}  // namespace stretto::detail::inline test_jobs
