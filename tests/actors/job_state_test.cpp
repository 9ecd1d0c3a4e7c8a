#include "stretto/actors/coordinator/job_state.hpp"

#include <csignal>

#include <gmock/gmock.h>

#include "stretto/launch/hosts/hostfile.hpp"
#include "stretto/launch/hosts/selection.hpp"

namespace stretto::detail {
namespace {

using enum SignalResponse;
constexpr Rank launcher = control::coordinator_node;

class JobStateTest : public testing::Test {
 protected:
  JobStateTest() {
    for (const int agent : {0, 1}) {
      state.agents.mark_starting(agent);
      state.agents.register_agent(agent, {.cores = 4, .address = "10.0.0.1"});
    }
    state.generation.start(job, state.agents.facts());
    state.enter(JobPhase::running);
    state.has_run = true;
    for (const Rank rank : {0, 1, 2, 3}) state.generation.join(rank, {});
  }

  static Job job_with_a_spare() {
    Job job{.max_restarts = 1, .offered = parse_host_list("a:2,b:2,c:2", "")};
    job.hosts = fill_hosts(job.offered, 4);
    return job;
  }

  const Job job = job_with_a_spare();
  JobState state = JobState::initial(job);
};

TEST_F(JobStateTest, ACopyFromItsBytesDecidesAsTheOriginalWould) {
  state.generation.disconnect(2);
  state.host_pool.lose(1);
  state.liveness.expect(1, Duration::zero());
  const Packet bytes = wire::encode(state);
  auto copy = wire::decode<JobState>(bytes);
  EXPECT_EQ(wire::encode(copy).bytes, bytes.bytes);
  EXPECT_EQ(copy.liveness.tick(), std::vector<Rank>{1});

  copy.begin_stopping();
  copy.generation.exit({.rank = 2, .exit = {.signal = SIGKILL}});
  const Conclusion first = copy.conclude(job);
  EXPECT_EQ(first.result.report, "rank 2 (b) was killed by SIGKILL");
  ASSERT_TRUE(first.restart_on);
  copy.restart(job, first.result, *first.restart_on);

  copy = wire::decode<JobState>(wire::encode(copy));
  EXPECT_EQ(copy.phase, JobPhase::starting);
  EXPECT_EQ(copy.generation.restarts, 1);
  EXPECT_EQ(copy.generation.rank_map.describe(2), "rank 2 (c)");
  copy.generation.start(job, copy.agents.facts());
  copy.generation.blame(0, "froze");
  const Conclusion second = copy.conclude(job);
  EXPECT_FALSE(second.restart_on);
  EXPECT_EQ(second.result.report,
            "rank 2 (b) was killed by SIGKILL; gave up after 1 restart without progress, when "
            "rank 0 (a) froze");
}

TEST_F(JobStateTest, OnlyASecondSignalToTheLauncherMeansNow) {
  EXPECT_EQ(state.interrupt(SIGTERM, 1), stop_with_grace);
  EXPECT_EQ(state.interrupt(SIGTERM, 1), ignore);
  EXPECT_EQ(state.interrupt(SIGTERM, launcher), ignore);
  EXPECT_EQ(state.interrupt(SIGHUP, launcher), ignore);
  EXPECT_EQ(state.interrupt(SIGPIPE, launcher), ignore);
  EXPECT_EQ(state.interrupt(SIGTERM, launcher), stop_now);
  EXPECT_FALSE(state.may_retry(job, {1, "a failure"}));
}

TEST_F(JobStateTest, OnlyTheKeyboardCutsASaveShort) {
  state.generation.stops_gracefully = true;
  EXPECT_EQ(JobState(state).interrupt(SIGQUIT, launcher), stop_with_grace);
  EXPECT_EQ(state.interrupt(SIGUSR1, launcher), ask_ranks_to_save);
  EXPECT_EQ(state.interrupt(SIGTERM, launcher), ignore);
  EXPECT_EQ(state.interrupt(SIGINT, launcher), stop_now);
}

TEST_F(JobStateTest, ATransitionThatIsNotInTheTableAborts) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(state.enter(JobPhase::finished), "only as its table allows");
}

TEST(HostRoster, PausesGrowUntilAHostHasServedForLong) {
  using namespace std::chrono_literals;
  HostRoster roster = HostRoster::of({.hosts = {{"a"}}, .most_ranks = 2});
  HostRoster::Entry& entry = roster.entries.at(0);
  std::vector<Duration> pauses;
  const auto fail_after = [&](Duration service) {
    entry.agent = 0;
    entry.is_usable = true;
    const Duration now = entry.time + service;
    roster.lose(0, now);
    pauses.push_back(entry.time - now);
  };
  for (int failure = 0; failure < 40; ++failure) fail_after(1s);
  fail_after(1h);
  EXPECT_EQ(std::vector(pauses.begin(), pauses.begin() + 3), (std::vector<Duration>{2s, 4s, 8s}));
  EXPECT_EQ(std::vector(pauses.end() - 2, pauses.end()), (std::vector<Duration>{10min, 2s}));
}

TEST(HostRoster, ASnapshotOutlastsTheLossOfAnyHostsButNeighbours) {
  EXPECT_TRUE(outlasts({0, 1, 2, 3}, {1, 3}));
  EXPECT_FALSE(outlasts({0, 1, 2, 3}, {1, 2}));
  EXPECT_TRUE(outlasts({0}, {1, 0}));
  EXPECT_FALSE(outlasts({0}, {1}));
}

TEST(Goodput, StepsThatAreTakenAgainCountAsLost) {
  using namespace std::chrono_literals;
  Goodput goodput;
  goodput.restored(0, 5s);
  goodput.stepped(40, 2s, 47s);
  goodput.interrupted(/*is_planned=*/false, 50s);
  goodput.restored(30, 56s);
  goodput.stepped(73, 0s, 99s);
  EXPECT_EQ(goodput.describe(100s),
            "goodput 73.0% of 100 s; starting 5.0%, saving 2.0%, lost work 13.0%, restarting 6.0%, "
            "since step 73 1.0%");
}

}  // namespace
}  // namespace stretto::detail
