#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>

#include "stretto/testing.hpp"

namespace stretto::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

struct Add {
  int amount = 0;
  using Reply = int;
};

class Counter : public Actor {
 public:
  using Accepts = Messages<Add>;
  int handle(Add add) { return total_ += add.amount; }

 private:
  int total_ = 0;
};

// In each of ten steps, every rank adds 1 to a counter on rank 0.
struct Counting {
  Report under(const Job& job, std::uint64_t seed) {
    return simulate(job, seed, [this](SimulatedRank& self) -> Future<> {
      if (self.rank() == 0) self.actors().spawn<Counter>("counter");
      const auto counter = self.actors().find<Counter>(0, "counter");
      for (int step = 1; step <= 10; ++step) {
        co_await self.step(step);
        total = std::max(total, co_await counter.request(Add{1}, 1h));
        history.emplace_back(self.restarts(), self.rank());
      }
    });
  }

  int total = 0;
  std::vector<std::pair<int, Rank>> history;
};

TEST(Simulate, EachFaultHasItsCauseAndFiresOnceOnEverySeed) {
  const std::map<std::string, std::string> causes{
      {"kill:rank=2,step=4", "rank 2 (host1) was killed by SIGKILL"},
      {"freeze:rank=2,step=4", "rank 2 (host1) has been silent for 10 s"},
      {"throw:rank=2,step=4", "rank 2 (host1) failed: injected by --fault throw:rank=2,step=4"},
      {"lose-host:host=host1,step=4", "the agent on host1 was lost"},
      {"cut-link:host=host1,step=4", "the agent on host1 has been silent for 10 s"}};
  for (const auto& [spec, cause] : causes) {
    for (int seed = 0; seed < 20; ++seed) {
      const Report report = Counting().under(
          {.ranks = 4, .hosts = 2, .faults = {spec}, .max_restarts = 3, .min_ranks = 2}, seed);
      SCOPED_TRACE(std::to_string(seed) + ": " + report.output);
      EXPECT_EQ(report.status, 0);
      EXPECT_THAT(report.cause, StartsWith(cause));
      EXPECT_EQ(report.restarts, 1);
      EXPECT_THAT(report.faults, ElementsAre(spec));
    }
  }
}

TEST(Simulate, AStepOfAnHourIsNoFailure) {
  Counting counting;
  const Report report = counting.under({.faults = {"slow:rank=1,step=2,seconds=3600"}}, 1);
  EXPECT_EQ(report.status, 0) << report.output;
  EXPECT_EQ(report.cause, "");
  EXPECT_EQ(counting.total, 20);
}

TEST(Simulate, AFaultThatIsGivenTwiceUsesUpTheRestarts) {
  const std::string spec = "kill:rank=0,step=1";
  const Report report = Counting().under({.faults = {spec, spec}, .max_restarts = 1}, 1);
  EXPECT_EQ(report.status, 137);
  EXPECT_EQ(report.restarts, 1);
  EXPECT_THAT(report.faults, ElementsAre(spec, spec));
}

TEST(Simulate, TheSeedDecidesTheHistory) {
  const auto history = [](int seed) {
    Counting counting;
    counting.under({.ranks = 5, .faults = {"kill:rank=3,step=6"}, .max_restarts = 1}, seed);
    return counting.history;
  };
  EXPECT_EQ(history(1), history(1));
  EXPECT_NE(history(1), history(2));
}

TEST(Simulate, ADeadlockEnds) {
  const Promise<> never;
  const Report report = simulate({}, 1, [&](SimulatedRank&) { return never.future(); });
  EXPECT_EQ(report.status, 1);
  EXPECT_THAT(report.cause, HasSubstr("neither taken a step nor ended in 600 s"));
}

TEST(Simulate, AFaultThatNeverFiresFailsTheTest) {
  EXPECT_NONFATAL_FAILURE(Counting().under({.faults = {"kill:rank=1,step=11"}}, 1),
                          "the fault kill:rank=1,step=11 never fired");
}

TEST(Simulate, RefusesWhatItCannotPlay) {
  for (const Job& job : {Job{.hosts = 3}, Job{.faults = {"kill:rank=0,step=1,in=snapshot"}},
                         Job{.faults = {"kill"}}, Job{.max_restarts = 1 << 30}}) {
    EXPECT_THROW(Counting().under(job, 1), UsageError);
  }
}

}  // namespace
}  // namespace stretto::testing
