// Models that the engine builds block by block, and batches that it deals out itself.
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

struct Dense : Block {
  Dense() : layer(register_module("layer", torch::nn::Linear(width, width))) {}
  Tensors forward(const Tensors& inputs) override {
    return {torch::dropout(layer(inputs[0]), 0.25, is_training()).tanh()};
  }
  torch::nn::Linear layer;
};

Blueprint tied_model() {
  auto dense = [] { return std::make_shared<Dense>(); };
  return {.blocks = {{"first", dense}, {"middle", dense}, {"last", dense}},
          .ties = {{"last.layer.weight", "first.layer.weight"}}};
}

Microbatches batch(std::int64_t count, std::int64_t first = 0) {
  return {count, [=](std::int64_t index) {
            return Microbatch{{rows(1 + ((first + index) % 3), first + index)}, {}};
          }};
}

Loss loss(const Tensors& outputs, const Tensors& /*targets*/) {
  return {loss_of(outputs[0]), outputs[0].size(0)};
}

History train_in_runs(const World& world, EngineOptions options, std::vector<std::int64_t> runs) {
  options.seed = 7;
  options.clip = 0.1;
  Engine engine(world, tied_model(), Sgd{.lr = 0.5}, options);
  History history;
  for (int step = 0; step < 2; ++step) {
    std::int64_t first = 0;
    for (const std::int64_t count : runs)
      engine.run(batch(count, std::exchange(first, first + count)), loss);
    history.steps.push_back(engine.step());
  }
  for (const auto& [name, shape] : engine.parameters())
    history.weights[name] = engine.get_parameter(name);
  EXPECT_TRUE(
      engine.get_parameter("last.layer.weight").equal(history.weights["first.layer.weight"]));
  return history;
}

TEST(Blueprint, InitialWeightsAndDropoutDoNotDependOnTheLayout) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    torch::manual_seed(world.rank());
    const History alone = train_in_runs(world.subset({world.rank()}), {}, {5});
    torch::manual_seed(100 + world.rank());
    expect_same(train_in_runs(world, options, {5}), alone, 1e-6);
    expect_same(train_in_runs(world, options, {3, 2}), alone, 1e-6);
  });
}

TEST(Blueprint, TheSeedAndTheBlockDecideTheWeightsAndTheGlobalGeneratorIsLeftAlone) {
  on_ranks(1, [](World& world) {
    torch::manual_seed(3);
    const at::Tensor next = torch::rand({4});
    torch::manual_seed(3);
    Engine one(world, tied_model(), Sgd{}, {.seed = 1});
    Engine two(world, tied_model(), Sgd{}, {.seed = 2});
    one.run(batch(2), loss);
    EXPECT_TRUE(torch::rand({4}).equal(next));
    const at::Tensor bias = one.get_parameter("first.layer.bias");
    EXPECT_FALSE(bias.equal(two.get_parameter("first.layer.bias")));
    EXPECT_FALSE(bias.equal(one.get_parameter("middle.layer.bias")));
  });
}

TEST(Blueprint, OneRankInitialisesEachParameterAndAllGetItsValue) {
  on_ranks(3, [](World& world) {
    for (const auto initialisation : {Initialisation::first_rank, Initialisation::any_rank}) {
      Blueprint model = tied_model();
      model.initialisation = initialisation;
      int calls = 0;
      model.initialise = [&](const std::string& /*name*/, const at::Tensor& value) {
        ++calls;
        value.normal_();
      };
      Engine engine(world, model, Sgd{});
      const at::Tensor by_rank = world.all_gather(torch::scalar_tensor(calls, at::kInt));
      EXPECT_EQ(by_rank.sum().item<int>(), 5);
      EXPECT_EQ(by_rank[0].item<int>() == 5, initialisation == Initialisation::first_rank);
      Engine alone(world.subset({world.rank()}), model, Sgd{});
      for (const auto& [name, shape] : engine.parameters()) {
        EXPECT_TRUE(engine.get_parameter(name).equal(alone.get_parameter(name))) << name;
      }
    }
  });
}

TEST(Blueprint, EvaluationCountsEachMicrobatchOnceWithoutDropout) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    Engine engine(world, tied_model(), Sgd{}, options);
    for (const std::int64_t count : {5, 3, 1}) {
      Tensors all;
      for (std::int64_t index = 0; index < count; ++index)
        all.push_back(batch(count).load(index).inputs[0]);
      at::Tensor x = torch::cat(all);
      for (const std::string block : {"first", "middle", "last"}) {
        const at::Tensor weight = engine.get_parameter(block + ".layer.weight");
        x = torch::linear(x, weight, engine.get_parameter(block + ".layer.bias")).tanh();
      }
      EXPECT_NEAR(engine.evaluate(batch(count), loss), loss_of(x).item<double>() / x.size(0), 1e-6);
    }
    EXPECT_TRUE(engine.module().is_training());
  });
}

}  // namespace
}  // namespace stretto::testing
