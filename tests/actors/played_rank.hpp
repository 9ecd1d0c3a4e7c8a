// A rank's process in the simulator. As in a RankRuntime, the real membership runs on one loop and
// the real collectives and snapshots on another; its program is a Tally.
#pragma once

#include <functional>
#include <memory>

#include "stretto/actors/rank/membership.hpp"
#include "stretto/actors/snapshots/regions.hpp"
#include "stretto/runtime/scope.hpp"
#include "stretto/transports/sim/simulation.hpp"
#include "tests/actors/tally.hpp"

namespace stretto::detail {

class PlayedRank;

/// What the ranks are to do, and who hears what they have done.
struct Script {
  std::int64_t steps = 0;
  std::int64_t snapshot_every = 1;
  Duration step_time{};
  Duration beat_interval{};
  /// A rank's data node is this far after its control node.
  int control_nodes = 0;
  std::function<std::shared_ptr<Snapshots>(std::shared_ptr<Snapshots>)> wrap;
  std::function<void(const PlayedRank&, std::int64_t step)> restored;
  std::function<void(const PlayedRank&, std::int64_t step)> saving;
  std::function<void(const PlayedRank&, std::int64_t step)> saved;
  std::function<void(const PlayedRank&, bool is_right)> finished;
};

class PlayedRank {
 public:
  struct Identity {
    Rank rank = 0;
    int size = 1;
    Rank node = 0;
    /// In the job's pool.
    int host = 0;
  };

  PlayedRank(Simulation& simulation, const Script& script, Identity identity,
             std::shared_ptr<Regions> regions, Duration start_time);
  ~PlayedRank();

  const Identity& identity() const { return identity_; }
  /// It rises from one generation to the next.
  Rank generation() const { return identity_.node - identity_.rank; }
  Rank data_node() const { return identity_.node + script_.control_nodes; }
  Future<Exit> exit() const { return exit_.future(); }
  bool is_frozen() const { return frozen_ && is_running(); }
  bool is_running() const { return !exit().ready(); }

  void end(Exit exit);
  void signal(int number);
  void freeze();
  void thaw();

 private:
  struct Parts;

  Future<> live(Duration start_time);
  Future<int> train(control::JoinReply job);

  Simulation& simulation_;
  const Script& script_;
  Identity identity_;
  std::shared_ptr<Regions> regions_;
  Promise<Exit> exit_;
  bool frozen_ = false;
  int caught_ = 0;
  std::unique_ptr<Parts> parts_;
  Scope scope_;
};

}  // namespace stretto::detail
