#include "stretto/tensors/metrics.hpp"

#include <cmath>

#include "tests/support/ranks.hpp"

namespace stretto::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(Metrics, AreSummedByNameAndMayBeWaitedForInAnyOrder) {
  on_ranks(3, [](World& world) {
    const double rank = world.rank();
    PendingMetrics early = sum_metrics_async(world, {{"tokens", 0x1p50 + rank}, {"", -rank}});
    PendingMetrics late = sum_metrics_async(world, {{"loss", rank == 1 ? NAN : 1}, {"seen", 1}});
    EXPECT_EQ(sum_metrics(world, {}), Metrics{});

    EXPECT_TRUE(std::isnan(late.wait().at("loss")));
    EXPECT_EQ(late.wait().at("seen"), 3);
    EXPECT_EQ(early.wait(), (Metrics{{"", -3}, {"tokens", 0x3p50 + 3}}));

    const World part = world.subset(rank == 1 ? std::vector{1} : std::vector{2, 0});
    EXPECT_EQ(sum_metrics(part, {{"ranks", 1}}).at("ranks"), part.size());
  });
}

TEST(Metrics, NoRankGetsASumIfNamesDiffer) {
  const auto output = AllOf(HasSubstr("diverged"), HasSubstr("loss"), HasSubstr("lost"),
                            ::testing::Not(HasSubstr("got a sum")));
  fails_on_ranks(3, output, [](World& world) {
    sum_metrics(world, {{world.rank() == 2 ? "lost" : "loss", 1}, {"seen", 1}});
    ADD_FAILURE() << "got a sum";
  });
}

}  // namespace
}  // namespace stretto::testing
