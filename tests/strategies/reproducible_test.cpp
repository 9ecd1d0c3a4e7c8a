#include "stretto/strategies/optim/exact_sum.hpp"
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

Piece::Forward with_dropout(Piece& net) {
  const auto dropping = [](Piece& unit) {
    return [layer = unit.linear("layer")](const at::Tensor& input) {
      return input + torch::dropout(layer(input).tanh(), 0.3, /*train=*/true);
    };
  };
  return in_turn({net.linear("stem"), net.unit("a", dropping), net.block("b"),
                  net.unit("c", dropping), net.linear("head")});
}

/// A unit's layer is also used before the unit, so the rest of its gradient comes late.
Piece::Forward with_a_late_gradient(Piece& net) {
  Piece::Forward layer;
  const auto unit = net.unit("a", [&](Piece& own) { return layer = own.linear("layer"); });
  return in_turn({layer, net.block("b"), unit});
}

void expect_the_bits_of_one_rank(const World& world, const Case& test, EngineOptions options) {
  options.reproducible = true;
  EngineOptions alone = options;
  alone.shard_group = 0;
  expect_same(train(world, test, options), train(world.subset({world.rank()}), test, alone), 0);
}

TEST(Reproducible, EveryLayoutGivesTheBitsOfOneRank) {
  on_every_layout([](const World& world, EngineOptions options) {
    options.clip = 0.5;
    expect_the_bits_of_one_rank(world,
                                {.build = with_dropout,
                                 .microbatches = {3, 1, 2, 4, 2, 0, 5},
                                 .optimizer = AdamW{.lr = 0.01},
                                 .accumulates = true},
                                options);
  });
}

TEST(Reproducible, AlsoWithOtherOptions) {
  on_ranks(3, [](World& world) {
    expect_the_bits_of_one_rank(world, {.optimizer = Muon{.lr = 0.01}}, {});
    expect_the_bits_of_one_rank(world, {.build = with_dropout},
                                {.recompute = true, .offload = true});
    expect_the_bits_of_one_rank(world, {}, {.sharding = Sharding::automatic, .report = quietly});
    expect_the_bits_of_one_rank(world, {.build = with_a_late_gradient},
                                {.sharding = Sharding::zero2});
    expect_one_process_numbers(world, {}, {.clip = 0.5, .reproducible = true});
  });
}

TEST(Reproducible, RefusesANarrowWire) {
  on_ranks(1, [](World& world) {
    EXPECT_THAT([&] { train(world, {}, {.wire = Wire::bf16, .reproducible = true}); },
                ThrowsMessage<UsageError>(HasSubstr("cannot go with")));
  });
}

TEST(ExactSum, IsTheSameHoweverATensorIsCut) {
  torch::manual_seed(0);
  const at::Tensor values = torch::randn({100'003}) * (8 * torch::randn({100'003})).exp();
  const at::Tensor whole = detail::binned_squares({values});
  for (const std::int64_t length : {64, 128, 6400}) {
    std::vector<at::Tensor> pieces = values.split(length);
    std::ranges::reverse(pieces);
    EXPECT_TRUE(detail::binned_squares(pieces).equal(whole)) << length;
  }
  EXPECT_NEAR((whole.sum() / values.to(at::kDouble).square().sum()).item<double>(), 1, 1e-6);
  EXPECT_TRUE(detail::binned_squares({torch::tensor({1.0F, NAN})}).sum().isnan().item<bool>());
  EXPECT_TRUE(detail::binned(torch::tensor({INFINITY})).sum().isinf().item<bool>());
}

}  // namespace
}  // namespace stretto::testing
