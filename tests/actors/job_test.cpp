#include <csignal>

#include <gmock/gmock.h>

#include "tests/actors/simulated_job.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// Each seed brings the signs of a failure to the coordinator in another order.
class JobTest : public testing::TestWithParam<int> {
 protected:
  template <class E>
  void fail(Rank rank, const std::string& message) {
    sim.run_until(member(rank).report(std::make_exception_ptr(E(message))));
  }
  Membership& member(Rank rank) { return *job.ranks.at(rank).membership; }

  void expect_end(int status, const std::string& report, Duration within = 1s) {
    const TimePoint start = sim.now();
    EXPECT_EQ(job.finish().status, status);
    EXPECT_EQ(job.console.err, report.empty() ? "" : "stretto: " + report + "\n");
    EXPECT_LE(sim.now() - start, within);
    EXPECT_EQ(job.running(), 0);
  }

  SimulatedJob job{static_cast<std::uint64_t>(GetParam()), {.hosts = {{"a", 1}, {"b", 3}}}};
  Simulation& sim = job.simulation;
};

INSTANTIATE_TEST_SUITE_P(Seeds, JobTest, testing::Range(0, 20));

TEST_P(JobTest, RanksJoinFindEachOtherAndLeave) {
  const auto& variables = job.ranks.at(2).command.variables;
  EXPECT_EQ(variables.at("LOCAL_RANK"), "1");
  EXPECT_EQ(variables.at("GROUP_RANK"), "1");
  EXPECT_EQ(variables.at("OMP_NUM_THREADS"), "2");
  job.join_all();

  const Future<std::string> address = member(0).lookup(3);
  sim.run_for(1s);
  member(3).publish("three");
  EXPECT_EQ(sim.run_until(address), "three");

  std::vector<Future<>> leaving;
  for (const Rank rank : {0, 1, 2}) leaving.push_back(member(rank).barrier({.last = true}));
  sim.run_for(1min);
  EXPECT_FALSE(leaving[0].ready());
  leaving.push_back(member(3).barrier({.last = true}));
  sim.run_until(when_all(leaving));
  for (const Rank rank : {0, 1, 2, 3}) {
    job.end(rank, {});
    if (rank < 3) sim.run_for(20s);
  }
  expect_end(0, "");
}

TEST_P(JobTest, AKilledRankIsNamedAndSurvivorsAreTold) {
  job.join_all();
  const Future<> waiting = member(0).barrier({});
  job.end(2, {.signal = SIGKILL});
  expect_end(137, "rank 2 (b) was killed by SIGKILL");
  EXPECT_THROW(waiting.get(), PeerError);
  EXPECT_EQ(message_of(waiting.error()), "rank 2 (b) was killed by SIGKILL");
}

TEST_P(JobTest, HostsWaitForAProcessThatIsSlowToDieButNotForEver) {
  job.join_all();
  job.has_dying_process = true;
  job.end(2, {.signal = SIGKILL});
  sim.run_for(1min);
  EXPECT_FALSE(job.is_done());
  job.has_dying_process = GetParam() % 2 == 0;
  expect_end(137, "rank 2 (b) was killed by SIGKILL", job.has_dying_process ? 62s : 1s);
}

TEST_P(JobTest, APeerErrorThatComesFirstIsNotTheCause) {
  job.join_all();
  fail<PeerError>(0, "lost rank 3");
  job.end(0, {.status = 1});
  sim.run_for(100ms);
  job.end(3, {.signal = SIGSEGV});
  expect_end(139, "rank 3 (b) was killed by SIGSEGV");
}

TEST_P(JobTest, APeerErrorAloneStillEndsTheJob) {
  job.join_all();
  fail<PeerError>(0, "lost rank 3");
  expect_end(1, "rank 0 (a) failed: lost rank 3");
}

TEST_P(JobTest, TheFirstFailureGivesItsMessageAndItsRanksStatus) {
  job.join_all();
  fail<Error>(1, "first");
  fail<Error>(0, "second");
  job.end(0, {.status = 5});
  job.end(1, {.status = 7});
  expect_end(7, "rank 1 (b) failed: first");
}

TEST_P(JobTest, AMistakeOfAllRanksNamesNone) {
  job.join_all();
  for (const Rank rank : {2, 0, 3, 1}) {
    fail<UsageError>(rank, "no such file");
    job.end(rank, {.status = 2});
  }
  expect_end(2, "no such file");
}

TEST_P(JobTest, AMistakeOfOneRankNamesIt) {
  job.join_all();
  fail<UsageError>(3, "no such file");
  expect_end(2, "rank 3 (b) failed: no such file");
}

TEST_P(JobTest, ARankMayNotExitWithoutLeaving) {
  job.join_all();
  job.end(1, {});
  expect_end(1, "rank 1 (b) exited with status 0 without leaving the job");
}

TEST_P(JobTest, ARankThatDropsOutButLivesOnIsNamed) {
  job.join_all();
  sim.kill(job.rank_map.node_of_rank(1));
  expect_end(1, "rank 1 (b) dropped out without leaving the job");
}

TEST_P(JobTest, ARankThatNeverJoinsFailsOnlyAJobThatWaitsForIt) {
  job.end(1, {});
  sim.run_for(1min);
  EXPECT_EQ(job.running(), 3);
  job.join(0);
  expect_end(1, "rank 1 (b) exited without joining the job, and other ranks wait for it");
}

TEST_P(JobTest, TheWaitForALateRankEnds) {
  for (const Rank rank : {0, 1, 3}) job.join(rank);
  expect_end(1, "rank 2 (b) has kept the others waiting 600 s to join; see --stall-timeout", 601s);
}

TEST_P(JobTest, AFrozenRankIsNamedAfterTheTimeoutAndNotBefore) {
  job.join_all();
  sim.freeze(job.rank_map.node_of_rank(3));
  sim.run_for(9s);
  EXPECT_FALSE(member(0).aborted().ready());
  expect_end(1, "rank 3 (b) has been silent for 10 s; see --heartbeat-timeout", 2500ms);
}

TEST_P(JobTest, ASuspendedCoordinatorBlamesNobody) {
  job.join_all();
  sim.freeze(control::coordinator_node);
  sim.run_for(1min);
  sim.thaw(control::coordinator_node);
  sim.run_for(1min);
  EXPECT_EQ(job.running(), 4);
}

TEST_P(JobTest, ALostHostIsNamedRatherThanItsRanks) {
  job.join_all();
  sim.kill(RankMap::node_of_agent(1));
  for (const Rank rank : {1, 2, 3}) job.end(rank, {.signal = SIGKILL});
  EXPECT_THAT(job.finish().report, HasSubstr("the agent on b was lost"));
  EXPECT_EQ(job.running(), 0);
}

TEST_P(JobTest, WithoutTheCoordinatorEverythingEnds) {
  job.join_all();
  sim.kill(control::coordinator_node);
  sim.run_for(1s);
  EXPECT_EQ(job.running(), 0);
}

TEST_P(JobTest, ARankThatLosesTheCoordinatorExitsByItself) {
  job.join_all();
  sim.freeze(RankMap::node_of_agent(0));
  sim.kill(control::coordinator_node);
  sim.run_for(1s);
  EXPECT_THAT(message_of(member(0).aborted().error()), HasSubstr("the launcher was lost"));
  EXPECT_TRUE(job.ranks.at(0).gave_up);
}

TEST_P(JobTest, AnInterruptIsPassedOnAndBlamesNoRank) {
  job.join_all();
  job.interrupt(SIGINT);
  expect_end(130, "stopped by SIGINT");
  EXPECT_EQ(job.ranks.at(3).exit.future().get().signal, SIGINT);
}

TEST_P(JobTest, AStuckConsoleKeepsNoRankAliveAndYieldsToAnInterrupt) {
  const Promise<> never;
  job.console.written = never.future();
  job.join_all();
  job.end(0, {.status = 3});
  sim.run_for(1s);
  EXPECT_EQ(job.running(), 0);
  EXPECT_FALSE(job.is_done());
  job.interrupt(SIGINT);
  EXPECT_EQ(job.finish().status, 3);
}

TEST(LargeJobTest, ABuiltInProgramOn1024RanksFailsWithStatus1) {
  SimulatedJob job(1, {.hosts = std::vector<Host>(128, {"node", 8}), .built_in = true});
  job.join_all();
  job.simulation.run_for(15s);
  job.end(777, {.signal = SIGKILL});
  EXPECT_EQ(job.finish().status, 1);
  EXPECT_EQ(job.console.err, "stretto: rank 777 (node) was killed by SIGKILL\n");
  EXPECT_EQ(job.running(), 0);
}

}  // namespace
}  // namespace stretto::detail
