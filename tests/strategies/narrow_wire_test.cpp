#include "stretto/strategies/sharding/narrow_wire.hpp"

#include "tests/strategies/split_model.hpp"

namespace stretto::testing {
namespace {

constexpr std::array narrow_wires{Wire::bf16, Wire::int8};

at::Tensor round_trip(Wire wire, const at::Tensor& values) {
  const at::Tensor packed = at::empty({detail::packed_bytes(wire, values.numel())}, at::kByte);
  detail::pack(wire, values.flatten(), packed);
  const at::Tensor back = at::full_like(values, NAN);
  detail::unpack(wire, packed, back.flatten(), /*overwrites=*/true);
  return back;
}

TEST(NarrowWire, EachBlockHasItsOwnScale) {
  const at::Tensor sizes = at::logspace(-30, 30, 2500).unsqueeze(1);
  const at::Tensor blocks = rows(2500, 0, wire_block) * sizes;
  blocks[7].zero_();
  blocks.select(1, 3).zero_();
  for (const Wire wire : narrow_wires) {
    const at::Tensor back = round_trip(wire, blocks);
    EXPECT_TRUE(((back - blocks).abs() <= blocks.abs().amax(1, true) / 253).all().item<bool>());
    EXPECT_TRUE((back.select(1, 3) == 0).all().item<bool>());
  }
}

TEST(NarrowWire, WhatIsNotFiniteStaysSo) {
  for (const Wire wire : narrow_wires) {
    for (const float odd : {NAN, INFINITY, -INFINITY}) {
      for (const int place : {0, 17, wire_block - 1}) {
        const at::Tensor blocks = rows(2, 0, wire_block);
        blocks[0][place] = odd;
        const at::Tensor is_finite = round_trip(wire, blocks).isfinite();
        EXPECT_FALSE(is_finite[0][place].item<bool>());
        EXPECT_TRUE(is_finite[1].all().item<bool>());
      }
    }
  }
}

TEST(NarrowWire, TrainsNearToOneProcessAndKeepsReplicasEqual) {
  on_every_layout([](const World& world, EngineOptions options) {
    for (const Wire wire : narrow_wires) {
      options.wire = wire;
      const Case test{.microbatches = {3, 1, 2, 4, 2, 5, 1, 1, 2},
                      .accumulates = wire == Wire::bf16,
                      .tolerance = world.size() == 1 ? 1e-5 : 0.01};
      const History found = train(world, test, options);
      expect_same(found, train_alone(test, options), test.tolerance);
      for (const auto& [name, weight] : found.weights) {
        const at::Tensor all = world.all_gather(weight.flatten().unsqueeze(0));
        EXPECT_TRUE((all == all[0]).all().item<bool>()) << name;
      }
      EngineOptions otherwise = options;
      otherwise.overlap = false;
      otherwise.offload = true;
      expect_same(train(world, test, otherwise), found, 0);
    }
  });
}

TEST(NarrowWire, ComposesWithAutomaticShardingAndSplitModels) {
  on_ranks(4, [](World& world) {
    expect_one_process_numbers(
        world, {.steps = 4, .tolerance = 0.01, .after_step = shuffling_residencies(1)},
        {.sharding = Sharding::automatic, .wire = Wire::int8, .report = quietly});
    expect_plain_numbers(world,
                         {.pipeline = {2, PipelineSchedule::zero_bubble}, .wire = Wire::int8},
                         {.tolerance = 0.02});
    expect_plain_numbers(world, {.tensor = {2}, .wire = Wire::bf16}, {.tolerance = 0.02});
  });
}

// Between them, the ranks send 1 and three times 2^-9 for one element. A sum in bf16 would be 1.
TEST(NarrowWire, SumsInFp32) {
  on_ranks(4, [](World& world) {
    const auto net = make([](Piece& self) {
      const at::Tensor weight = self.register_parameter("weight", at::zeros({4L * wire_block}));
      return [=](const at::Tensor& x) { return (weight * x).sum(); };
    });
    Engine engine(world, *net, Sgd{.lr = 4}, {.wire = Wire::bf16});
    engine.backward(net->forward(at::tensor(world.rank() == 1 ? 1.F : 0x1p-9F)), 1);
    engine.step();
    EXPECT_TRUE((engine.get_parameter("weight") == -1 - (3 * 0x1p-9)).all().item<bool>());
  });
}

TEST(NarrowWire, OneRanksOverflowSkipsTheStepEverywhere) {
  on_every_layout([](const World& world, EngineOptions options) {
    for (const Wire wire : narrow_wires) {
      options.wire = wire;
      const auto net = make(three_blocks);
      Engine engine(world, *net, Sgd{.lr = 0.1}, options);
      // The first rank owns that element.
      const at::Tensor weight = net->named_parameters()["stem.weight"];
      const float factor = world.rank() == world.size() - 1 ? INFINITY : 1;
      engine.backward(loss_of(net->forward(rows(1, 0))) + (weight[0][0] * factor), 1);
      EXPECT_TRUE(engine.step().skipped);
    }
  });
}

TEST(NarrowWire, SendsAsLittleAsItsTypesSay) {
  on_ranks(2, [](World& world) {
    const auto share = [&](Sharding sharding, Wire wire) {
      return bytes_of_a_step(world, {.sharding = sharding, .wire = wire}, 2) /
             bytes_of_a_step(world, {.sharding = sharding}, 2);
    };
    EXPECT_NEAR(share(Sharding::ddp, Wire::bf16), 0.5, 0.001);
    EXPECT_NEAR(share(Sharding::ddp, Wire::int8), 68. / 256, 0.001);
    EXPECT_NEAR(share(Sharding::fsdp, Wire::int8), 68. / 256, 0.005);
  });
}

}  // namespace
}  // namespace stretto::testing
