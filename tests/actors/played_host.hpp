// A host in the simulator: the real agent, on a machine whose processes and memory are played.
#pragma once

#include <csignal>
#include <deque>

#include "stretto/actors/agent/agent.hpp"
#include "stretto/actors/rank_map.hpp"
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

class PlayedHost final : public Machine {
 public:
  using Spawn = std::function<PlayedRank&(PlayedRank::Identity identity)>;

  PlayedHost(Simulation& simulation, int number, std::shared_ptr<HeapRegions> memory, Spawn spawn)
      : regions(std::move(memory)),
        simulation_(simulation),
        number_(number),
        spawn_(std::move(spawn)) {}

  Rank node() const { return RankMap::node_of_agent(number_); }
  void start_agent(Duration beat_interval) {
    system_.emplace(simulation_.loop(node()), &simulation_.fabric(node()), node(),
                    simulation_.size());
    system_->spawn<Agent>(control::agent_name, std::ref(*this), beat_interval, Promise<>());
  }

  HostFacts facts() const override { return {}; }
  void keep_snapshots(int count) override {
    if (count == 0) ++wipes;
    regions->regions.resize(count == 0 ? 0 : std::max(regions->count(), count * regions_per_rank));
  }
  Future<Exit> start(Rank rank, Rank node, const Command& command) override {
    const int size = std::stoi(command.variables.at("WORLD_SIZE"));
    return (ranks[rank] = &spawn_({rank, size, node, number_}))->exit();
  }
  Future<std::string> read(Rank rank, Channel /*channel*/) override {
    return ranks.at(rank)->exit().then([](Exit) { return std::string(); });
  }
  bool is_suspended(Rank rank) const override { return ranks.at(rank)->is_frozen(); }
  void signal(int number) override {
    for (const auto& [rank, process] : ranks) process->signal(number);
  }
  void sweep() override { signal(SIGKILL); }

  std::shared_ptr<HeapRegions> regions;
  /// The last process of each rank that has run here.
  std::map<Rank, PlayedRank*> ranks;
  /// How often its snapshots have been dropped.
  int wipes = 0;
  /// A fault has hit the host as a whole, so the job may give up on it.
  bool is_struck = false;

 private:
  Simulation& simulation_;
  int number_;
  Spawn spawn_;
  std::optional<System> system_;
};

}  // namespace stretto::detail
