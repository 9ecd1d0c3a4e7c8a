#include <gtest/gtest.h>
#include <stretto/stretto.hpp>
#include <stretto/testing.hpp>
#include <torch/nn/modules/linear.h>

namespace {

void train(stretto::World& world) {
  torch::nn::Linear net(4, 1);
  stretto::Engine engine(world, *net, stretto::Sgd{.lr = 0.1});
  for (int step = 1; step <= 5; ++step) {
    engine.backward(net(torch::ones({2, 4})).square().sum(), 2);
    EXPECT_FALSE(engine.step().skipped);
  }
}

TEST(Trainer, SurvivesAKill) {
  const auto report = stretto::testing::launch(
      {.ranks = 2, .faults = {"kill:rank=1,step=3"}, .max_restarts = 1}, train);
  EXPECT_EQ(report.status, 0) << report.output;
  EXPECT_EQ(report.cause, "rank 1 (localhost) was killed by SIGKILL");
  EXPECT_EQ(report.restarts, 1);
}

}  // namespace
