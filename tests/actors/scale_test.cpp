// What the control messages of a job cost as it grows, counted on the simulator's links.
#include <csignal>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/actors/simulated_job.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;

constexpr int ranks_per_host = 8;

Job job_on(int hosts, bool external_ranks = false) {
  if (external_ranks) return {.hosts = std::vector<Host>(std::size_t{ranks_per_host} * hosts)};
  Job job;
  for (int host = 0; host < hosts; ++host) {
    job.hosts.push_back({fmt::format("node{:03}", host), ranks_per_host});
  }
  return job;
}

struct Cost {
  ControlTraffic start;
  ControlTraffic beats;
};

// Each rank joins, publishes its address and asks for those of its two neighbours.
Cost measure(int hosts, bool external_ranks = false) {
  SimulatedJob job(1, job_on(hosts, external_ranks), external_ranks);
  job.join_all();
  const int size = job.rank_map.size();
  std::vector<Future<>> lookups;
  for (auto& [rank, process] : job.ranks) {
    process.membership->publish(std::string(500, 'a'));
    for (const Rank peer : {(rank + 1) % size, (rank + size - 1) % size}) {
      lookups.push_back(process.membership->lookup(peer).done());
    }
  }
  job.simulation.run_until(when_all(lookups));
  Cost cost{.start = std::exchange(job.traffic, {})};
  job.simulation.run_for(10s);
  cost.beats = job.traffic;
  EXPECT_FALSE(job.is_done());
  fmt::print("{} ranks on {} hosts: {} packets ({} bytes) to start, {} ({} bytes) in 10 s\n", size,
             hosts, cost.start.packets, cost.start.bytes, cost.beats.packets, cost.beats.bytes);
  return cost;
}

TEST(ScaleTest, StartUpAndHeartbeatsCostTheSamePerHostAtAnySize) {
  const Cost small = measure(2);
  EXPECT_EQ(small.beats.packets, 2 * (1 + ranks_per_host) * 20);
  for (const int hosts : {16, 128}) {
    const Cost large = measure(hosts);
    const std::size_t times = hosts / 2;
    EXPECT_EQ(large.start.packets, small.start.packets * times);
    EXPECT_EQ(large.beats.packets, small.beats.packets * times);
    EXPECT_EQ(large.beats.bytes, small.beats.bytes * times);
    // Variables such as RANK get more digits.
    EXPECT_LT(large.start.bytes, small.start.bytes * times * 101 / 100);
  }
}

TEST(ScaleTest, SoDoTheyWithoutAgents) {
  const Cost small = measure(2, true);
  const Cost large = measure(128, true);
  EXPECT_EQ(large.start.bytes, small.start.bytes * 64);
  EXPECT_EQ(large.beats.bytes, small.beats.bytes * 64);
}

TEST(ScaleTest, OneFrozenRankAmongAThousandIsNamed) {
  SimulatedJob job(2, job_on(128));
  job.join_all();
  job.simulation.freeze(job.rank_map.node_of_rank(777));
  const TimePoint start = job.simulation.now();
  EXPECT_EQ(job.finish().report,
            "rank 777 (node097) has been silent for 10 s; see --heartbeat-timeout");
  EXPECT_LT(job.simulation.now() - start, 12s);
  EXPECT_EQ(job.running(), 0);
}

TEST(ScaleTest, OneOddHostAmongManyIsNamedBeforeAnyRankStartsWork) {
  SimulatedJob job(3, job_on(128));
  for (auto& [rank, process] : job.ranks) {
    process.profile.versions["UCX"] = job.rank_map.host_of(rank) == 41 ? "1.18.0" : "1.22.0";
  }
  EXPECT_THROW(job.join_all(), PeerError);
  EXPECT_EQ(job.finish().report,
            "hosts have different builds of UCX (1.18.0 on node041; 1.22.0 on node000, node001, "
            "node002 and 124 more): install the same on each");
}

}  // namespace
}  // namespace stretto::detail
