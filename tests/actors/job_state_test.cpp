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
  EXPECT_FALSE(state.may_retry({1, "a failure"}));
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

}  // namespace
}  // namespace stretto::detail
