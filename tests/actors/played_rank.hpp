// A rank's process in the simulator. As in a RankRuntime, the real membership runs on one loop and
// the real collectives and snapshots on another; its program is a Tally.
#pragma once

#include <functional>
#include <memory>

#include "stretto/actors/rank/membership.hpp"
#include "stretto/actors/snapshots/regions.hpp"
#include "stretto/runtime/scope.hpp"
#include "tests/actors/played_network.hpp"
#include "tests/actors/tally.hpp"

namespace stretto::detail {

class PlayedRank;

/// What the ranks are to do, and who hears what they have done.
struct Script {
  std::int64_t steps = 0;
  std::int64_t snapshot_every = 1;
  Duration step_time{};
  Duration beat_interval{};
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
    int host = 0;
    /// Tells its agent from every other that the job has had.
    int agent = 0;
    std::uint16_t hub = 0;
  };

  PlayedRank(PlayedNetwork& network, const Script& script, Identity identity,
             std::shared_ptr<Regions> regions, Duration start_time);
  ~PlayedRank();

  const Identity& identity() const { return identity_; }
  /// It rises from one generation to the next.
  Rank generation() const { return identity_.node - identity_.rank; }
  Future<Exit> exit() const { return exit_.future(); }
  bool is_frozen() const { return frozen_ && is_running(); }
  bool is_running() const { return !exit().ready(); }

  void end(Exit exit);
  void signal(int number);
  void freeze();
  void thaw();
  void cut_control_link() { PlayedNetwork::cut_off(process_); }
  void cut_data_link(Rank peer) {
    data_path_.network.cuts.insert(std::minmax(identity_.rank, peer));
  }

 private:
  struct Parts;

  Future<> live(Duration start_time);
  Future<int> train(control::JoinReply job);
  Future<bool> save(Tally& tally, Snapshots& snapshots);

  PlayedNetwork& network_;
  const Script& script_;
  Identity identity_;
  PlayedNetwork::Process& process_;
  PlayedNetwork::DataPath& data_path_;
  std::shared_ptr<Regions> regions_;
  Promise<Exit> exit_;
  bool frozen_ = false;
  int caught_ = 0;
  std::unique_ptr<Parts> parts_;
  Scope scope_;
};

}  // namespace stretto::detail
