// Compute in 16 bits, with master weights and sums in 32.
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

// The gradient of its one parameter, which starts at 1, is the input.
Piece::Forward one_factor(Piece& net) {
  return net.unit("unit", [](Piece& self) {
    const at::Tensor factor = self.register_parameter("factor", torch::ones({1}));
    return [=](const at::Tensor& x) { return x * factor; };
  });
}

TEST(Precision, SixteenBitsStayWithinTheirTolerances) {
  on_every_layout([](const World& world, EngineOptions options) {
    options.precision = Precision::bf16;
    expect_one_process_numbers(world, {.tolerance = 2e-2}, options);
    options.precision = Precision::fp16;
    expect_one_process_numbers(world, {.tolerance = 2e-3}, options);
  });
}

// In bf16, 256 + 1 is 256, and 1 - 2^-12 is 1.
TEST(Precision, SumsAndMasterWeightsKeepWhatBf16WouldLose) {
  on_every_layout([](const World& world, EngineOptions options) {
    options.precision = Precision::bf16;
    const auto net = make(one_factor);
    Engine engine(world, *net, Sgd{.lr = 0x1p-20}, options);
    for (int index = world.rank(); index < 11; index += world.size()) {
      const at::Tensor output = net->forward(torch::full({1}, index == 0 ? 256 : 1, at::kBFloat16));
      EXPECT_EQ(output.scalar_type(), at::kBFloat16);
      engine.backward(output.sum(), 1);
    }
    EXPECT_NEAR(engine.step().grad_norm, 266.0 / 11, 1e-5);
    EXPECT_NEAR(engine.get_parameter("unit.factor").item<double>(), 1 - (266.0 / 11 * 0x1p-20),
                1e-7);
  });
}

TEST(Precision, Fp16HalvesItsScaleUntilNoRankOverflows) {
  on_every_layout([](const World& world, EngineOptions options) {
    options.precision = Precision::fp16;
    const auto net = make(one_factor);
    Engine engine(world, *net, Sgd{.lr = 1e-5}, options);
    const double input = world.rank() == world.size() - 1 ? 10'000 : 0;
    for (const double scale : {16, 8, 4}) {
      engine.backward(net->forward(torch::full({1}, input, at::kHalf)).to(at::kFloat).sum(), 1);
      const StepResult result = engine.step();
      EXPECT_EQ(result.loss_scale, scale);
      EXPECT_EQ(result.skipped, scale > 4);
    }
    EXPECT_NEAR(engine.get_parameter("unit.factor").item<double>(), 1 - (0.1 / world.size()), 1e-6);
  });
}

TEST(Precision, Fp16RaisesItsScaleAfter500FiniteSteps) {
  on_ranks(1, [](World& world) {
    const auto net = make(one_factor);
    Engine engine(world, *net, Sgd{}, {.precision = Precision::fp16});
    for (int step = 1; step <= 501; ++step) {
      engine.backward(net->forward(torch::ones({1}, at::kHalf)).sum(), 1);
      ASSERT_EQ(engine.step().loss_scale, step <= 500 ? 16 : 32);
    }
  });
}

TEST(Precision, SettingAParameterSetsItsMaster) {
  on_every_layout([](const World& world, EngineOptions options) {
    options.precision = Precision::bf16;
    const auto net = make(three_blocks);
    Engine engine(world, *net, AdamW{.lr = 0}, options);
    for (const auto& [name, shape] : engine.parameters()) {
      engine.set_parameter(name, torch::full(shape, 0.0101 * (1 + world.rank())));
    }
    const auto twin = make(three_blocks);
    engine.copy_to(*twin);
    twin->to(at::kBFloat16);
    const at::Tensor input = rows(2, 0).to(at::kBFloat16);
    const at::Tensor output = net->forward(input);
    EXPECT_TRUE(output.equal(twin->forward(input)));
    engine.backward(loss_of(output), 2);
    engine.step();
    for (const auto& [name, shape] : engine.parameters()) {
      EXPECT_TRUE(engine.get_parameter(name).equal(torch::full(shape, 0.0101))) << name;
    }
  });
}

}  // namespace
}  // namespace stretto::testing
