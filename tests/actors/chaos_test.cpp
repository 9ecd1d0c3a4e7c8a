// STRETTO_SEEDS sets how many seeds run, and STRETTO_SEED the first.
#include <cstdlib>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/actors/chaos_run.hpp"

namespace stretto::detail {
namespace {

using testing::HasSubstr;

constexpr std::uint64_t usual_seeds = 1000;

std::uint64_t number_in(const char* variable, std::uint64_t otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::stoull(value) : otherwise;
}

// A broken invariant aborts, and must name its seed too.
std::array<char, 80> replay_hint;

void print_hint_and_die(int number) {
  std::fputs(replay_hint.data(), stderr);
  std::signal(number, SIG_DFL);
  std::raise(number);
}

/// Its `status` counts the jobs that have finished. Nothing unless there are enough to count on.
std::optional<ChaosResult> sum_over_seeds(bool is_detached) {
  const std::uint64_t first = number_in("STRETTO_SEED", 0);
  const std::uint64_t seeds = number_in("STRETTO_SEEDS", usual_seeds);
  const auto earlier_handler = std::signal(SIGABRT, print_hint_and_die);
  ChaosResult sum;
  for (std::uint64_t seed = first; seed < first + seeds && !testing::Test::HasFailure(); ++seed) {
    *fmt::format_to(replay_hint.data(), "replay with STRETTO_SEED={} STRETTO_SEEDS=1\n", seed) = 0;
    SCOPED_TRACE(replay_hint.data());
    const ChaosResult result = run_chaos(seed, is_detached);
    EXPECT_EQ(result.offence, std::nullopt) << result.history;
    sum.status += result.status == 0 ? 1 : 0;
    sum.recoveries += result.recoveries;
    sum.recoveries_from_copies += result.recoveries_from_copies;
    sum.recoveries_on_fewer += result.recoveries_on_fewer;
    sum.resizes += result.resizes;
    sum.takeovers += result.takeovers;
  }
  std::signal(SIGABRT, earlier_handler);
  fmt::print(
      "{} of {} jobs finished, after {} recoveries: {} from copies, {} on fewer ranks; {} resizes, "
      "{} takeovers\n",
      sum.status, seeds, sum.recoveries, sum.recoveries_from_copies, sum.recoveries_on_fewer,
      sum.resizes, sum.takeovers);
  if (seeds < usual_seeds || testing::Test::HasFailure()) return std::nullopt;
  return sum;
}

// Without these counts, the faults might have stopped reaching what they are meant to try.
TEST(ChaosTest, AJobEndsRightAndLosesNoWholeSnapshot) {
  const std::optional<ChaosResult> sum = sum_over_seeds(/*is_detached=*/false);
  if (!sum) return;
  EXPECT_GT(sum->status, usual_seeds / 2);
  EXPECT_GT(sum->recoveries_from_copies, usual_seeds / 20);
  EXPECT_GT(sum->recoveries_on_fewer, usual_seeds / 50);
}

TEST(ChaosTest, ADetachedJobOutlivesAnyHostAndIsNeverInTwoPlaces) {
  const std::optional<ChaosResult> sum = sum_over_seeds(/*is_detached=*/true);
  if (!sum) return;
  EXPECT_GT(sum->status, usual_seeds / 2);
  EXPECT_GT(sum->resizes, usual_seeds / 2);
  EXPECT_GT(sum->takeovers, usual_seeds / 4);
}

// Both of a rank's regions are one, so a snapshot is written over the last.
class OneRegion final : public HeapRegions {
  Buffer open(int region) override { return HeapRegions::open(region & ~1); }
  Buffer resize(int region, std::size_t bytes) override {
    return HeapRegions::resize(region & ~1, bytes);
  }
};

// It calls a snapshot whole while the copies are still on their way.
class Hasty final : public Snapshots {
 public:
  explicit Hasty(std::shared_ptr<Snapshots> real) : real_(std::move(real)) {}

  Future<std::optional<Snapshot>> recover_up_to(std::int64_t step) override {
    return real_->recover_up_to(step);
  }
  Future<std::optional<Buffer>> begin(std::size_t bytes) override {
    co_await committed_;
    co_return co_await real_->begin(bytes);
  }
  Future<> commit(std::int64_t step) override {
    committed_ = [](auto real, auto step) -> Future<> { co_await real->commit(step); }(real_, step);
    return {};
  }

 private:
  std::shared_ptr<Snapshots> real_;
  Future<> committed_;
};

void expect_caught(const Tampering& bug) {
  for (std::uint64_t seed = 0; seed < usual_seeds; ++seed) {
    const ChaosResult result = run_chaos(seed, false, bug);
    if (!result.offence || !result.offence->ends_with("its snapshot was whole")) continue;
    EXPECT_EQ(run_chaos(seed, false, bug).history, result.history);
    EXPECT_EQ(run_chaos(seed, false).offence, std::nullopt);
    return;
  }
  FAIL() << "no seed finds the bug";
}

TEST(ChaosTest, ItCatchesASnapshotThatOverwritesTheLast) {
  expect_caught({.regions = [] { return std::make_shared<OneRegion>(); }});
}

TEST(ChaosTest, ItCatchesACommitThatDoesNotWait) {
  expect_caught({.snapshots = [](auto real) { return std::make_shared<Hasty>(real); }});
}

TEST(ChaosTest, ASeedReplaysExactly) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const std::string history = run_chaos(seed, seed % 2 == 0).history;
    EXPECT_THAT(history, HasSubstr("\n"));
    EXPECT_EQ(run_chaos(seed, seed % 2 == 0).history, history);
    EXPECT_NE(run_chaos(seed + 2, seed % 2 == 0).history, history);
  }
}

}  // namespace
}  // namespace stretto::detail
