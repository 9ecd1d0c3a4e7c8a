#include <csignal>
#include <fstream>
#include <thread>

#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>

#include "stretto/strategies/engine.hpp"
#include "stretto/testing.hpp"

namespace stretto::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

void train(World& world, const std::function<void(const StepResult&)>& after_step = {}) {
  torch::nn::Linear net(4, 1);
  Engine engine(world, *net, Sgd{.lr = 0.01});
  for (int step = 1; step <= 20; ++step) {
    engine.backward(net(torch::ones({2, 4})).square().sum(), 2);
    const StepResult result = engine.step();
    if (after_step) after_step(result);
  }
}

TEST(Launch, AFunctionGoesOnWithoutALostHost) {
  const Job job{.ranks = 3,
                .hosts = 2,
                .faults = {"lose-host:host=host1,step=3", "nan:rank=1,step=5"},
                .max_restarts = 1,
                .min_ranks = 2};
  const Report report = launch(job, [](World& world) {
    train(world, [](const StepResult& result) { EXPECT_EQ(result.skipped, result.step == 5); });
    if (world.rank() == 0) std::ofstream(folder() / "size") << world.size();
  });
  EXPECT_EQ(report.status, 0) << report.output;
  EXPECT_THAT(report.cause, HasSubstr("the agent on host1 was lost"));
  EXPECT_EQ(report.restarts, 1);
  EXPECT_EQ(report.faults, job.faults);
  int size = 0;
  std::ifstream(folder() / "size") >> size;
  EXPECT_EQ(size, 2);
}

TEST(Launch, RanksSeeTheReportsOfEarlierJobsAndTheirFailuresCount) {
  const Report first = launch({.ranks = 1}, {"sh", "-c", "echo once; exit 7"});
  ASSERT_EQ(first.status, 7);
  EXPECT_EQ(first.cause, "rank 0 (localhost) exited with status 7");
  // From another thread, since in the rank too this one's failures are being intercepted.
  const auto body = [&](World&) {
    std::thread([&] { ADD_FAILURE() << first.output; }).join();
    std::raise(SIGKILL);
  };
  EXPECT_NONFATAL_FAILURE(launch({.ranks = 1}, body), "[rank 0] once");
}

TEST(Launch, ACallThatNoRankReachesFailsTheTest) {
  if (std::filesystem::exists(folder() / "seen")) return;
  std::ofstream(folder() / "seen") << "";
  EXPECT_NONFATAL_FAILURE(launch({.ranks = 1}, [](World&) {}), "no rank came as far");
}

TEST(Launch, AFaultThatNeverFiresFailsTheTest) {
  const Job job{.faults = {"kill:rank=1,step=1"}};
  EXPECT_NONFATAL_FAILURE(launch(job, {"true"}), "the fault kill:rank=1,step=1 never fired");
}

TEST(Launch, ARefusalIsTheCause) {
  const Report report = launch({}, {"/no/such/trainer"});
  EXPECT_EQ(report.status, 2);
  EXPECT_THAT(report.cause, HasSubstr("cannot run \"/no/such/trainer\""));
}

// Load can slow the other rank too, but not by this much in most of its steps.
TEST(Launch, ARankThatIsAlwaysSlowIsNamed) {
  const Job job{.faults = {"slow:rank=1,step=1,steps=20,seconds=0.25"}};
  const Report report = launch(job, [](World& world) { train(world); });
  EXPECT_EQ(report.status, 0);
  EXPECT_THAT(report.faults, ElementsAre(job.faults[0]));
  EXPECT_THAT(report.output, HasSubstr("stretto: warning: rank 1 (localhost) is slow"));
}

}  // namespace
}  // namespace stretto::testing
