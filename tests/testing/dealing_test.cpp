// Under reproducible sums: microbatches that are dealt by speed, and those that are repeated.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include "stretto/strategies/dealing/rounds.hpp"
#include "stretto/strategies/dealing/verdict.hpp"
#include "stretto/strategies/engine.hpp"
#include "stretto/testing.hpp"

namespace stretto::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr std::array modes{Sharding::ddp, Sharding::zero1, Sharding::zero2, Sharding::fsdp};

struct Layer : Block {
  Tensors forward(const Tensors& inputs) override {
    return {torch::dropout(linear(inputs.front()).tanh(), 0.2, is_training())};
  }
  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(9, 9));
};

struct Training {
  EngineOptions options;
  int steps = 3;
  int microbatches = 7;
  /// Is called as a rank loads a microbatch, and may change it.
  std::function<void(const World&, at::Tensor&)> on_load = [](const World&, at::Tensor&) {};

  /// Returns each step's loss, and the weights.
  at::Tensor run(const World& world) const {
    Blueprint model;
    for (const char* name : {"a", "b", "c"})
      model.blocks.push_back({name, [] { return std::make_shared<Layer>(); }});
    EngineOptions own = options;
    own.reproducible = true;
    own.clip = 0.5;
    Engine engine(world, model, AdamW{.lr = 0.01}, own);
    Tensors results;
    for (int step = 1; step <= steps; ++step) {
      const auto load = [&](std::int64_t index) {
        at::Tensor input = (at::arange(18.0).view({2, 9}) * step + index).sin();
        on_load(world, input);
        return Microbatch{{input}};
      };
      engine.run({microbatches, load}, [](const Tensors& outputs, const Tensors&) {
        return Loss{outputs.front().square().sum(), 2};
      });
      results.push_back(at::tensor({engine.step().loss}, at::kDouble));
    }
    for (const ParameterInfo& each : engine.parameters())
      results.push_back(engine.get_parameter(each.name).flatten().to(at::kDouble));
    return at::cat(results);
  }
};

at::Tensor on_one_rank(Training training) {
  training.options.shard_group = 0;
  at::Tensor results;
  simulate({.ranks = 1}, 0, [&](World& world) { results = training.run(world); });
  return results;
}

TEST(Dealing, GivesAQuickRankMoreOnlyIfThatPays) {
  using detail::deal_by_speed;
  using Rounds = std::vector<detail::Round>;
  EXPECT_EQ(deal_by_speed(12, {1, 2}, 4), (Rounds{{4, 2}, {4, 2}}));
  EXPECT_EQ(deal_by_speed(12, {2.1, 1}, 2), (Rounds(4, {1, 2})));
  EXPECT_EQ(deal_by_speed(5, {1, 100}, 4), (Rounds{{4, 1}}));
  EXPECT_EQ(deal_by_speed(12, {1, 1.2}, 4), Rounds{});
  EXPECT_EQ(deal_by_speed(12, {1, 2}, 1), Rounds{});
}

TEST(Dealing, ASlowRankGetsLessAndTheBitsStay) {
  at::set_num_threads(1);
  for_each_seed(20, [](std::uint64_t seed) {
    const int ranks = 2 + static_cast<int>(seed % 3);
    Training training{{.sharding = modes.at(seed % modes.size()),
                       .shard_group = ranks == 4 && seed % 5 < 3 ? 2 : 0,
                       .recompute = seed % 5 == 0,
                       .offload = seed % 7 == 0,
                       .repeat_every = 9},
                      /*steps=*/8,
                      /*microbatches=*/6 * ranks};
    const at::Tensor expected = on_one_rank(training);
    std::vector<int> loads(ranks);
    training.on_load = [&](const World& world, at::Tensor&) {
      ++loads[world.rank()];
      sleep_for(world.rank() == 1 ? 200ms : 100ms);
    };
    const Report report = simulate({.ranks = ranks}, seed, [&](World& world) {
      EXPECT_TRUE(training.run(world).equal(expected));
    });
    EXPECT_EQ(report.status, 0) << report.output;
    EXPECT_LE(loads[1] + 15, loads[0]);
  });
}

// The step, the rank and the microbatch pick the bit. A rank with no microbatch of its own has it
// flipped in the one that it repeats.
TEST(Repeats, EveryFlippedBitIsBlamedOnItsRank) {
  at::set_num_threads(1);
  for_each_seed(200, [](std::uint64_t seed) {
    const int ranks = 2 + static_cast<int>(seed % 3);
    const auto culprit = seed / 3 % ranks;
    const Training training{{.sharding = modes.at(seed / 5 % modes.size()), .repeat_every = 1},
                            /*steps=*/6,
                            /*microbatches=*/ranks - 1 + static_cast<int>(seed % 7)};
    const Job job{.ranks = ranks,
                  .faults = {fmt::format("flip:rank={},step={}", culprit, 2 + (seed / 12 % 5))}};
    const Report report = simulate(job, seed, [&](World& world) { training.run(world); });
    EXPECT_THAT(report.cause,
                StartsWith(fmt::format("rank {} (localhost) computes wrongly", culprit)));
  });
}

TEST(Repeats, RaiseNoFalseAlarmAndChangeNoBit) {
  at::set_num_threads(1);
  for_each_seed(12, [](std::uint64_t seed) {
    const Training training{{.sharding = modes.at(seed % modes.size()), .repeat_every = 1},
                            /*steps=*/20,
                            /*microbatches=*/1 + static_cast<int>(seed % 7)};
    const at::Tensor expected = on_one_rank(training);
    const Report report =
        simulate({.ranks = 2 + static_cast<int>(seed % 3)}, seed,
                 [&](World& world) { EXPECT_TRUE(training.run(world).equal(expected)); });
    EXPECT_EQ(report.status, 0) << report.output;
  });
}

TEST(Repeats, BlameNoRankForAProgramThatIsNotReproducible) {
  int loads = 0;
  Training training{{.repeat_every = 1}};
  const auto body = [&](World& world) { training.run(world); };
  training.on_load = [&](const World&, at::Tensor& input) { input += ++loads; };
  EXPECT_EQ(simulate({.ranks = 3}, 0, body).status, 0);
  training.on_load = [](const World& world, at::Tensor& input) { input += world.rank(); };
  EXPECT_THAT(simulate({.ranks = 3}, 0, body).cause, HasSubstr("the same microbatches"));
}

TEST(Repeats, AMajorityTellsWhichRankIsAlwaysWrong) {
  using Kind = detail::Verdict::Kind;
  EXPECT_EQ(detail::judge({{1, 1}, {2, 2}, {1, 1}}).rank, 1);
  EXPECT_EQ(detail::judge({{1, 1}, {2, 2}}).kind, Kind::deadlock);
  EXPECT_EQ(detail::judge({{1, 1}, {2, 3}, {4, 1}}).kind, Kind::random);
}

}  // namespace
}  // namespace stretto::testing
