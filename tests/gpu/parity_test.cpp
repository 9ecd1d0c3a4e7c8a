// Every strategy on the GPU double gives the numbers of one plain process on the CPU.
#include "apps/train/utilisation.hpp"
#include "stretto/strategies/engine/engine_access.hpp"
#include "stretto/training/checkpointer.hpp"
#include "tests/strategies/habits.hpp"
#include "tests/strategies/split_model.hpp"
#include "tests/tensors/communicator_suite.hpp"

namespace stretto::testing {
namespace {

TEST(GpuParity, EveryShardingMode) {
  on_gpu_ranks(4, [](World& world) {
    ASSERT_FALSE(world.device().is_cpu());
    for (const Sharding sharding : all_modes) {
      expect_one_process_numbers(world, {}, {.sharding = sharding, .clip = 0.5});
      expect_one_process_numbers(
          world,
          {.steps = 2, .optimizer = AdamW{.lr = 0.01}, .accumulates = true, .tolerance = 1e-4},
          {.sharding = sharding, .shard_group = 2});
    }
    expect_one_process_numbers(world.subset({world.rank()}), {}, {});
    expect_one_process_numbers(world, {}, {.overlap = false});
  });
}

TEST(GpuParity, AutomaticShardingAndNarrowWires) {
  on_gpu_ranks(4, [](World& world) {
    const std::vector<std::int64_t> microbatches{3, 1, 2, 4, 2, 5, 1, 1, 2};
    for (const std::uint64_t budget : {std::uint64_t{0}, std::uint64_t{1} << 30}) {
      const bool is_given = budget > 0;
      expect_one_process_numbers(
          world, {.microbatches = microbatches, .after_step = shuffling_residencies(budget)},
          {.sharding = Sharding::automatic,
           .shard_group = is_given ? 2 : 0,
           .offload = is_given,
           .memory_bytes = budget,
           .report = quietly});
    }
    const Case near{.microbatches = microbatches, .steps = 2, .tolerance = 0.01};
    expect_one_process_numbers(world, near, {.sharding = Sharding::ddp, .wire = Wire::bf16});
    expect_one_process_numbers(world, near, {.wire = Wire::int8});
    expect_one_process_numbers(world, near,
                               {.shard_group = 2, .offload = true, .wire = Wire::int8});
  });
}

class SumsByItself : public Strategy {
  Future<> reduce_gradient(GradientExchange exchange) override {
    const at::Tensor all = co_await exchange.ranks.all_gather_async(exchange.whole);
    exchange.shard.copy_(all.sum(0).narrow(0, exchange.offset, exchange.shard.numel()));
  }
};

TEST(GpuParity, StrategiesAndTheirCollectives) {
  on_gpu_ranks(2, [](World& world) {
    const auto plain = world.actors().spawn<Strategy>("plain");
    const auto own = world.actors().spawn<SumsByItself>("own");
    for (const Sharding sharding : {Sharding::ddp, Sharding::fsdp}) {
      expect_one_process_numbers(world, {}, {.sharding = sharding, .strategy = plain});
      expect_one_process_numbers(world, {}, {.sharding = sharding, .strategy = own});
    }
  });
}

TEST(GpuParity, ReproducibleSums) {
  on_gpu_ranks(4, [](World& world) {
    for (const EngineOptions& options :
         {EngineOptions{.sharding = Sharding::ddp, .clip = 0.5, .reproducible = true},
          {.shard_group = 2, .offload = true, .reproducible = true}}) {
      expect_one_process_numbers(world, {}, options);
    }
  });
}

TEST(GpuParity, MuonAndAProgramThatUsesItsWeightsAndGradients) {
  on_gpu_ranks(2, [](World& world) {
    for (const EngineOptions& options :
         {EngineOptions{}, {.sharding = Sharding::ddp}, {.offload = true}}) {
      expect_one_process_numbers(world, {.optimizer = Muon{.lr = 0.01}, .tolerance = 1e-4},
                                 options);
      expect_plain_habits(world, {.before_step = clip_and_mask, .after_step = clamp_and_shrink},
                          options);
    }
  });
}

struct AsInPython : detail::Face {
  bool has_pytorchs_rules() const override { return true; }
};

TEST(GpuParity, OneRankEvaluatesOnWeightsThatItsPeersServe) {
  on_gpu_ranks(2, [](World& world) {
    const auto net = make(three_blocks);
    const auto plain = make(three_blocks);
    Engine engine(world, *net, Sgd{.lr = 0.1});
    detail::EngineAccess::model(engine).set_face(std::make_unique<AsInPython>());
    engine.backward(loss_of(net->forward(rows(2, 0).to(world.device()))), 2);
    engine.step();
    if (world.rank() == 1) return engine.copy_to(*plain);
    const at::NoGradGuard no_grad;
    const at::Tensor outputs = net->forward(rows(2, 1).to(world.device())).cpu();
    engine.copy_to(*plain);
    EXPECT_TRUE(outputs.allclose(plain->forward(rows(2, 1)), 1e-5, 1e-5));
  });
}

TEST(GpuParity, AnOffloadedOptimizer) {
  on_gpu_ranks(4, [](World& world) {
    for (const Sharding sharding : all_modes) {
      expect_one_process_numbers(world, {.steps = 2},
                                 {.sharding = sharding, .shard_group = 2, .offload = true});
    }
    expect_plain_numbers(world, {.pipeline = {2}, .tensor = {2}, .offload = true});
    expect_plain_numbers(world, {.precision = Precision::bf16, .offload = true},
                         {.tolerance = 0.05});
  });
}

TEST(GpuParity, PipelineAndTensorRanks) {
  on_gpu_ranks(4, [](World& world) {
    for (std::size_t index = 0; index < all_schedules.size(); ++index) {
      expect_plain_numbers(world,
                           {.sharding = all_modes[index], .pipeline = {2, all_schedules[index]}});
    }
    expect_plain_numbers(world, {.pipeline = {4}});
    expect_plain_numbers(world, {.tensor = {2}});
    expect_plain_numbers(world, {.pipeline = {2}, .tensor = {2, true}});
  });
}

TEST(GpuParity, HalfPrecisionDropoutAndRecomputation) {
  on_gpu_ranks(2, [](World& world) {
    expect_plain_numbers(world, {.precision = Precision::bf16}, {.tolerance = 0.05});
    expect_plain_numbers(world, {.sharding = Sharding::zero2, .precision = Precision::fp16},
                         {.tolerance = 0.005});

    const at::Generator generator = at::globalContext().defaultGenerator(world.device());
    const at::Tensor before = generator.get_state();
    const History alone = train_split(world.subset({world.rank()}), {}, {.dropout = 0.3});
    EXPECT_NE(alone.steps[0].loss, train_split(world.subset({world.rank()}), {}).steps[0].loss);
    expect_same(train_split(world, {.recompute = true}, {.dropout = 0.3}), alone, 1e-5);
    expect_same(train_split(world, {.pipeline = {2}, .recompute = true}, {.dropout = 0.3}), alone,
                1e-5);
    EXPECT_TRUE(generator.get_state().equal(before));
  });
}

/// Without a seed, so that dropout draws from the GPU's generator as the checkpoint left it.
History train_to(const World& world, const std::filesystem::path& folder, int last) {
  const auto net = make([](Piece& self) {
    return in_turn({three_blocks(self), [](auto x) { return torch::dropout(x, 0.3, true); }});
  });
  at::Generator generator = at::globalContext().defaultGenerator(world.device());
  generator.set_current_seed(world.rank());
  Engine engine(world, *net, AdamW{.lr = 0.01});
  Checkpointer checkpointer(engine, {.folder = folder, .every_steps = 1});
  History history;
  for (std::int64_t step = checkpointer.restore(); step < last; ++step) {
    engine.backward(loss_of(net->forward(rows(2, step + world.rank()).to(world.device()))), 2);
    history.steps = {engine.step()};
    EXPECT_TRUE(checkpointer.step());
  }
  checkpointer.save();
  for (const auto& [name, shape] : engine.parameters())
    history.weights[name] = engine.get_parameter(name);
  return history;
}

TEST(GpuParity, ACheckpointGoesOnWithTheSameBits) {
  on_gpu_ranks(2, [](World& world) {
    const History unbroken = train_to(world, folder() / "unbroken", 4);
    train_to(world, folder() / "broken", 2);
    expect_same(train_to(world, folder() / "broken", 4), unbroken, 0);
  });
}

TEST(Utilisation, KnowsOnlyWholeGpusByName) {
  using detail::peak_flops_of;
  EXPECT_EQ(peak_flops_of("NVIDIA H100 80GB HBM3", Precision::bf16), 989e12);
  EXPECT_EQ(peak_flops_of("NVIDIA H100 PCIe", Precision::fp16), 756e12);
  EXPECT_EQ(peak_flops_of("NVIDIA A100-SXM4-40GB", Precision::fp32), 19.5e12);
  EXPECT_EQ(peak_flops_of("NVIDIA A100-SXM4-40GB", Precision::fp32, /*tf32=*/true), 156e12);
  EXPECT_FALSE(peak_flops_of("NVIDIA A100-SXM4-40GB MIG 1g.5gb", Precision::bf16));
  EXPECT_FALSE(peak_flops_of("NVIDIA RTX A1000", Precision::bf16));
}

TEST(GpuCommunicator, CombinesEveryTypeByEveryReduction) {
  on_gpu_ranks(3, check_every_type_and_reduction);
}
TEST(GpuCommunicator, MovesTensorsOfAnyLayout) { on_gpu_ranks(3, check_calls_that_move_tensors); }
TEST(GpuCommunicator, ServesTheBackendOfTorchDistributed) { on_gpu_ranks(3, check_the_backend); }

}  // namespace
}  // namespace stretto::testing
