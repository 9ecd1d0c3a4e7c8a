#include "stretto/training/sampler.hpp"

#include <random>

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "stretto/strategies/engine.hpp"
#include "stretto/strategies/unit.hpp"
#include "stretto/training/loader.hpp"
#include "tests/support/ranks.hpp"

namespace stretto {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

/// What all ranks together train on in each step, sorted.
std::vector<Indices> steps_of(int ranks, std::int64_t count, const SamplerOptions& options,
                              SamplerPosition start) {
  std::vector<Indices> steps;
  for (Rank rank = 0; rank < ranks; ++rank) {
    const std::vector<Indices> batches = Sampler(rank, ranks, count, options).batches(start);
    steps.resize(std::max(steps.size(), batches.size()));
    for (std::size_t step = 0; step < batches.size(); ++step) {
      EXPECT_THAT(batches[step], ::testing::Not(IsEmpty()));
      steps[step].insert(steps[step].end(), batches[step].begin(), batches[step].end());
    }
  }
  for (Indices& step : steps) std::ranges::sort(step);
  return steps;
}

TEST(Sampler, DealsPlacesInTurnEvenIfTheBatchDoesNotDivide) {
  auto batches = [](Rank rank) {
    return Sampler(rank, 3, 9, {.global_batch = 4, .shuffle = false}).batches();
  };
  EXPECT_THAT(batches(0), ElementsAre(Indices{0, 3}, Indices{6}));
  EXPECT_THAT(batches(1), ElementsAre(Indices{1}, Indices{4, 7}));
  EXPECT_THAT(batches(2), ElementsAre(Indices{2}, Indices{5}, Indices{8}));
}

TEST(Sampler, StepsAreThoseOfOneRankAfterAResumeOnAnyNumber) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    auto from = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
    const int count = from(1, 60);
    const SamplerOptions options{.global_batch = from(1, 12), .seed = random()};
    SamplerPosition position{.epoch = from(0, 5)};
    const std::int64_t epoch = position.epoch;
    const std::vector<Indices> unbroken = steps_of(1, count, options, position);

    std::vector<Indices> resumed;
    while (position.epoch == epoch) {
      const int ranks = from(1, 8);
      const std::vector<Indices> left = steps_of(ranks, count, options, position);
      const int done = from(0, static_cast<int>(left.size()));
      resumed.insert(resumed.end(), left.begin(), left.begin() + done);
      position = Sampler(from(0, ranks - 1), ranks, count, options).after(position, done);
    }
    EXPECT_EQ(resumed, unbroken);
    EXPECT_EQ(position, SamplerPosition{.epoch = epoch + 1});
  }
}

TEST(Sampler, ResumesWithAnotherGlobalBatchAndSeesEachSampleOnce) {
  const SamplerOptions before{.global_batch = 16};
  std::vector<Indices> steps = steps_of(3, 100, before, {});
  steps.resize(2);
  const SamplerPosition position = Sampler(0, 3, 100, before).after({}, 2);
  EXPECT_EQ(position, (SamplerPosition{0, 32}));
  std::ranges::copy(steps_of(2, 100, {.global_batch = 7}, position), std::back_inserter(steps));

  std::vector<int> times(100);
  for (const Indices& step : steps) {
    for (const std::int64_t sample : step) ++times.at(sample);
  }
  EXPECT_THAT(times, ::testing::Each(1));
}

TEST(Sampler, AnEmptyDataSetHasEmptyEpochs) {
  const Sampler sampler(0, 2, 0, {.global_batch = 4});
  EXPECT_THAT(sampler.batches(), IsEmpty());
  EXPECT_EQ(sampler.after({}, 0), SamplerPosition{.epoch = 1});
}

TEST(Sampler, RefusesBadInput) {
  auto refuses = [](const char* words) { return ThrowsMessage<UsageError>(HasSubstr(words)); };
  EXPECT_THAT([] { Sampler(2, 2, 5, {.global_batch = 1}); }, refuses("rank 2 of 2"));
  EXPECT_THAT([] { Sampler(0, 1, -1, {.global_batch = 1}); }, refuses("-1 samples"));
  EXPECT_THAT([] { Sampler(0, 1, 5, {}); }, refuses("global_batch is 0"));
  const Sampler sampler(0, 1, 5, {.global_batch = 2});
  EXPECT_THAT([&] { sampler.batches({.samples = 6}); }, refuses("another data set"));
  EXPECT_THAT([&] { sampler.batches({.epoch = -1}); }, refuses("epoch -1"));
  EXPECT_THAT([&] { sampler.after({}, 4); }, refuses("has 3 left"));
}

// Under FSDP a rank without samples must still serve its shard to the others.
void expect_each_sample_counts_once(const World& world, std::int64_t count, Sharding sharding) {
  torch::manual_seed(0);
  const at::Tensor inputs = torch::randn({count, 40});
  torch::nn::Sequential model(Unit<torch::nn::LinearImpl>(40, 30),
                              Unit<torch::nn::LinearImpl>(30, 1));
  const at::Tensor expected = model->forward(inputs).detach().flatten();
  Engine engine(world, *model, Sgd{}, {.sharding = sharding});

  const at::Tensor outputs = at::zeros({count});
  const at::Tensor times = at::zeros({count});
  const Sampler sampler(world, count, {.global_batch = world.size()});
  auto load = [](const Indices& indices) { return torch::tensor(indices); };
  for (const at::Tensor& rows : Loader(sampler.batches(), load)) {
    const at::NoGradGuard no_grad;
    outputs.index_add_(0, rows, model->forward(inputs.index({rows})).flatten());
    times.index_add_(0, rows, at::ones(rows.sizes()));
  }
  engine.finish();
  world.all_reduce(outputs);
  world.all_reduce(times);
  EXPECT_TRUE(times.equal(at::ones({count}))) << times;
  EXPECT_TRUE(outputs.allclose(expected, 0, 1e-6)) << outputs << expected;
}

TEST(Sampler, EachValidationSampleCountsOnce) {
  for (const auto& [count, ranks] : {std::pair(5, 2), std::pair(3, 7)}) {
    testing::on_ranks(ranks, [count](World& world) {
      for (const auto mode : {Sharding::ddp, Sharding::zero1, Sharding::zero2, Sharding::fsdp}) {
        expect_each_sample_counts_once(world, count, mode);
      }
    });
  }
}

}  // namespace
}  // namespace stretto
