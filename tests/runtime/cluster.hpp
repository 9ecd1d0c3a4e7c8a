// Actor systems on simulated ranks.
#pragma once

#include <deque>
#include <string>

#include <gmock/gmock.h>

#include "stretto/runtime/system.hpp"
#include "stretto/transports/sim/simulation.hpp"

namespace stretto::testing {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

struct Cluster {
  explicit Cluster(int ranks, detail::SystemOptions options = {}, std::uint64_t seed = 1)
      : simulation(seed, ranks) {
    for (Rank rank = 0; rank < ranks; ++rank) {
      systems.emplace_back(simulation.loop(rank), &simulation.fabric(rank), rank, ranks, options);
    }
  }

  System& operator[](Rank rank) { return systems[rank]; }

  template <class T>
  T wait(const Future<T>& future) {
    return simulation.run_until(future);
  }

  /// For ThrowsMessage.
  template <class T>
  std::function<void()> waiting_for(Future<T> future) {
    return [this, future] { wait(future); };
  }

  detail::Simulation simulation;
  std::deque<System> systems;
};

}  // namespace stretto::testing
