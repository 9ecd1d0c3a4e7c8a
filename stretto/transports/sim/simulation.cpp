#include "stretto/transports/sim/simulation.hpp"

#include <algorithm>
#include <deque>

#include <fmt/format.h>

#include "stretto/transports/sim/sim_fabric.hpp"

namespace stretto::detail::inline transports {

struct Simulation::Parts {
  Parts(std::uint64_t seed, const SimulationOptions& options)
      : seed(seed), event_queue(seed), network{event_queue, options} {}

  std::uint64_t seed;
  EventQueue event_queue;
  SimNetwork network;
  std::deque<SimLoop> loops;
  std::deque<SimFabric> fabrics;
  std::set<Rank> killed;
};

Simulation::Simulation(std::uint64_t seed, int ranks, SimulationOptions options)
    : parts_(std::make_unique<Parts>(seed, options)) {
  if (ranks < 1 || options.min_latency > options.max_latency || options.bytes_per_second <= 0) {
    throw UsageError("a simulation needs a rank, a range of latencies and a positive bandwidth");
  }
  for (Rank rank = 0; rank < ranks; ++rank) {
    SimLoop& loop = parts_->loops.emplace_back(parts_->event_queue);
    parts_->network.fabrics.push_back(&parts_->fabrics.emplace_back(parts_->network, loop, rank));
  }
}

Simulation::~Simulation() {
  // Dropped promises call back, and their callbacks post, so the loops outlast all work.
  for (SimFabric& fabric : parts_->fabrics) fabric.drop_transfers();
  for (SimLoop& loop : parts_->loops) loop.drop_held_work();
  parts_->event_queue.clear();
}

int Simulation::size() const { return static_cast<int>(parts_->loops.size()); }
TimePoint Simulation::now() const { return parts_->event_queue.now(); }
Loop& Simulation::loop(Rank rank) { return parts_->loops.at(rank); }
Fabric& Simulation::fabric(Rank rank) { return parts_->fabrics.at(rank); }

void Simulation::run_while(const std::function<bool()>& waiting) {
  while (waiting()) {
    if (!parts_->event_queue.step()) {
      throw Error(fmt::format("the simulation with seed {} is stuck: no event is left after {} s",
                              parts_->seed, to_seconds(now().time_since_epoch())));
    }
  }
}

void Simulation::run_for(Duration duration) { parts_->event_queue.run_to(now() + duration); }

void Simulation::post(std::function<void()> work) {
  parts_->event_queue.add(now(), std::move(work));
}

void Simulation::watch_transfers(std::function<void(Rank, Rank, std::size_t)> watcher) {
  parts_->network.watcher = std::move(watcher);
}

void Simulation::kill(Rank rank) {
  freeze(rank);
  parts_->killed.insert(rank);
  parts_->fabrics.at(rank).die();
}

void Simulation::freeze(Rank rank) { parts_->loops.at(rank).freeze(); }

void Simulation::thaw(Rank rank) {
  if (!parts_->killed.contains(rank)) parts_->loops.at(rank).thaw();
}

void Simulation::cut(Rank one, Rank other) { parts_->network.cuts.insert(std::minmax(one, other)); }

}  // namespace stretto::detail::inline transports
