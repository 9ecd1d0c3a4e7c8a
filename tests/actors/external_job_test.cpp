// A job without agents, in the simulator. Each seed brings the messages in another order.
#include <gmock/gmock.h>

#include "tests/actors/simulated_job.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;

class ExternalRankJobTest : public testing::TestWithParam<int> {
 protected:
  ExternalRankJobTest() {
    for (auto& [rank, process] : job.ranks) process.profile.host = rank < 2 ? "a" : "b";
    job.join_all();
  }
  Membership& member(Rank rank) { return *job.ranks.at(rank).membership; }

  void expect_each(std::initializer_list<Rank> ranks, bool gave_up, const std::string& report) {
    for (const Rank rank : ranks) {
      EXPECT_EQ(job.ranks.at(rank).gave_up, gave_up) << rank;
      EXPECT_EQ(job.ranks.at(rank).report, report) << rank;
    }
  }

  SimulatedJob job{static_cast<std::uint64_t>(GetParam()),
                   {.hosts = std::vector<Host>(4)},
                   /*has_external_ranks=*/true};
  Simulation& sim = job.simulation;
};

INSTANTIATE_TEST_SUITE_P(Seeds, ExternalRankJobTest, testing::Range(0, 20));

TEST_P(ExternalRankJobTest, RanksThatHaveLeftMayOutliveRankZero) {
  std::vector<Future<>> leaving;
  for (const Rank rank : {0, 1, 2, 3}) leaving.push_back(member(rank).barrier({.last = true}));
  sim.run_until(when_all(leaving));
  sim.kill(control::coordinator_node);
  sim.run_for(1min);
  expect_each({1, 2, 3}, false, "");
  EXPECT_EQ(job.console.err, "");
}

TEST_P(ExternalRankJobTest, NoRankIsFreeToExitBeforeTheReportIsOut) {
  const Future<> bystander = member(1).report(std::make_exception_ptr(PeerError("lost rank 3")));
  const Future<> culprit = member(3).report(std::make_exception_ptr(Error("no memory")));
  sim.run_while([&] { return !bystander.ready() && !culprit.ready(); });
  EXPECT_EQ(job.console.err, "stretto: rank 3 (b) failed: no memory\n");
  sim.run_for(1s);
  expect_each({0, 1, 2, 3}, true, "");
}

TEST_P(ExternalRankJobTest, AKilledRankIsNamedWithoutWaitingForAnAgent) {
  job.end(2, {});
  sim.run_for(50ms);
  EXPECT_EQ(job.console.err, "stretto: rank 2 (b) dropped out without leaving the job\n");
}

TEST_P(ExternalRankJobTest, ASilentRankZeroIsNamedByTheOthers) {
  sim.freeze(control::coordinator_node);
  sim.run_for(9s);
  expect_each({1, 2, 3}, false, "");
  sim.run_for(3s);
  expect_each(
      {1, 2, 3}, true,
      "rank 0, which coordinates the job, has been silent for 10 s; see --heartbeat-timeout");
}

}  // namespace
}  // namespace stretto::detail
