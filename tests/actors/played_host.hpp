// The programs behind a job, in the simulator: the real coordinator, agents and standbys, put
// together as apps/launcher does it, on machines whose processes and memory are played.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "stretto/actors/coordinator/managed_coordinator.hpp"
#include "stretto/actors/failover/follower.hpp"
#include "tests/actors/played_rank.hpp"

namespace stretto::detail {

class HeapRegions : public Regions {
 public:
  int count() const override { return static_cast<int>(regions.size()); }
  Buffer open(int region) override { return regions.at(region); }
  Buffer resize(int region, std::size_t bytes) override {
    Buffer& memory = regions.at(region);
    if (memory.bytes == bytes) return memory;
    const Buffer old = std::exchange(memory, Buffer::allocate(bytes));
    std::fill_n(memory.data, bytes, std::byte{});
    std::copy_n(old.data, std::min(old.bytes, bytes), memory.data);
    return memory;
  }
  std::size_t free_bytes() const override { return free; }
  std::size_t max_region_bytes() const override { return SIZE_MAX; }

  std::vector<Buffer> regions;
  std::size_t free = SIZE_MAX;
};

class PlayedCluster;

/// A launcher or a standby.
class PlayedHub {
 public:
  PlayedHub(PlayedCluster& cluster, int host);

  void stand_by();
  void coordinate(control::Replica replica);
  /// A standby exits with its agent, unless it coordinates.
  void lose_agent();
  bool coordinates() const { return is_coordinating_ && !process.is_dead; }

  template <class Message>
  void tell(Message message) {
    if (!coordinates()) return;
    system_->find<control::ToCoordinator>(0, control::coordinator_name).send(std::move(message));
  }

  PlayedNetwork::Process& process;
  const std::uint16_t port;
  std::function<void()> on_exit;

 private:
  void open();
  void exit();

  PlayedCluster& cluster_;
  control::ReplicaVersion seen_;
  bool has_agent_ = false;
  bool is_coordinating_ = false;
  /// How often it has been opened.
  int life_ = 0;
  std::unique_ptr<Transport> transport_;
  std::optional<System> system_;
};

class PlayedAgent final : public Machine {
 public:
  /// `on_exit` is told how its command has ended.
  PlayedAgent(PlayedCluster& cluster, int host, int number, const PlayedHub& hub,
              std::function<void(Exit)> on_exit);

  HostFacts facts() const override;
  void keep_snapshots(int count) override;
  Future<Exit> start(Rank rank, Rank node, const Command& command) override;
  Future<std::string> read(Rank rank, Channel channel) override;
  bool is_suspended(Rank rank) const override { return ranks.at(rank)->is_frozen(); }
  void signal(int number) override;
  void sweep() override { signal(SIGKILL); }

  void exit();

  PlayedNetwork::Process& process;
  const int number;
  std::shared_ptr<HeapRegions> regions;
  /// The last process of each rank that has run here.
  std::map<Rank, PlayedRank*> ranks;
  /// How often its snapshots have been dropped.
  int wipes = 0;
  Allegiance allegiance;

 private:
  void serve();

  PlayedCluster& cluster_;
  const int id_;
  std::uint16_t hub_port_;
  PlayedHub* standby_ = nullptr;
  std::function<void(Exit)> on_exit_;
  std::unique_ptr<Transport> link_;
  std::optional<System> system_;
};

/// Its hosts are named host0, host1 and so on.
class PlayedCluster {
 public:
  struct Observer {
    std::function<std::shared_ptr<HeapRegions>()> make_regions;
    std::function<void(const PlayedRank&)> on_start;
    /// For each coordinator that ends without being deposed.
    std::function<void(const JobResult&)> on_result;
    std::function<void(const std::string& why)> on_crash;
  };

  PlayedCluster(PlayedNetwork& network, const Job& job, const Script& script, Console& console,
                Observer observer)
      : network(network),
        job(job),
        script(script),
        console(console),
        observer(std::move(observer)) {}

  static std::string name_of(int host) { return "host" + std::to_string(host); }
  /// Starting a process takes up to this.
  Duration start_time() { return network.events.draw({}, std::chrono::milliseconds(20)); }
  /// Ends every process there. It starts none until it is taken out of `powered_off`.
  void power_off(int host);

  PlayedNetwork& network;
  const Job& job;
  const Script& script;
  Console& console;
  const Observer observer;
  std::set<int> powered_off;
  int agents_started = 0;
  std::map<std::uint16_t, int> host_of_port;
  std::deque<PlayedRank> ranks;
  std::deque<PlayedAgent> agents;
  std::deque<PlayedHub> hubs;
};

}  // namespace stretto::detail
