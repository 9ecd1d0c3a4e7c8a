// On the GPU double: what takes memory or makes tensors, and when.
#include "apps/models/language_model.hpp"
#include "tests/gpu/double/control.hpp"
#include "tests/strategies/split_model.hpp"
#include "tests/support/operators.hpp"

namespace stretto::testing {
namespace {

TEST(GpuMemory, NcclHasConnectedEverythingBeforeTheFirstStep) {
  for (const EngineOptions& options :
       {EngineOptions{},
        {.sharding = Sharding::ddp},
        {.sharding = Sharding::zero1, .shard_group = 2, .precision = Precision::bf16},
        {.pipeline = {4}},
        {.pipeline = {2, PipelineSchedule::interleaved}},
        {.pipeline = {4, PipelineSchedule::interleaved}},
        {.tensor = {2}},
        {.pipeline = {2}, .tensor = {2, true}}}) {
    on_gpu_ranks(4, [&](World& world) {
      Engine engine(world, split_model(), AdamW{}, options);
      EXPECT_GT(gpu_double::take_counts().connections, 0);
      engine.run(token_batch(5), token_loss(engine));
      engine.step();
      engine.evaluate(token_batch(3), token_loss(engine));
      engine.finish();
      EXPECT_EQ(gpu_double::take_counts().connections, 0);
    });
  }
}

// Just past a power of two.
constexpr std::int64_t rows_of_wide = 257;
constexpr std::int64_t columns_of_wide = 1024;

std::shared_ptr<Piece> wide_layer() {
  return make([](Piece& self) { return self.linear("wide", columns_of_wide, rows_of_wide); });
}

void step_wide(const World& world, Engine& engine, Piece& net) {
  engine.backward(loss_of(net.forward(rows(2, 1, columns_of_wide).to(world.device()))), 2);
  engine.step();
}

TEST(GpuMemory, OffloadingPinsNoMoreThanItUses) {
  on_gpu_ranks(1, [](World& world) {
    const auto net = wide_layer();
    Engine engine(world, *net, AdamW{}, {.offload = true});
    step_wide(world, engine, *net);
    const double masters_and_sums = 8. * rows_of_wide * (columns_of_wide + 1);
    EXPECT_NEAR(gpu_double::pinned_bytes(), masters_and_sums, 0.01 * masters_and_sums);
  });
}

TEST(GpuMemory, TheNormTakesAFlatWhole) {
  on_gpu_ranks(1, [](World& world) {
    const auto net = wide_layer();
    Engine engine(world, *net, AdamW{});
    std::size_t tensors = 0;
    watch_operators(
        [&](std::string_view name, auto arguments) {
          if (name == "aten::_foreach_norm") tensors += arguments[0].toListRef().size();
        },
        [&] { step_wide(world, engine, *net); });
    EXPECT_EQ(tensors, 1);
  });
}

TEST(GpuMemory, GroupedHeadsAreRepeatedOnlyWhereNoFusedKernelTakesThem) {
  on_gpu_ranks(1, [](World& world) {
    const detail::ModelSource llama = detail::open_model("llama-tiny", {});
    for (const auto& [precision, key_heads] :
         {std::pair(Precision::fp32, 8), {Precision::bf16, 4}}) {
      Engine engine(world, detail::blueprint_of(llama, 8), Sgd{}, {.precision = precision});
      std::vector<std::int64_t> found;
      watch_operators(
          [&](std::string_view name, auto arguments) {
            if (name != "aten::scaled_dot_product_attention") return;
            found.push_back(arguments[1].toTensor().size(1));
          },
          [&] { engine.forward({torch::zeros({1, 8}, at::kLong)}); });
      EXPECT_EQ(found, std::vector<std::int64_t>(4, key_heads));
    }
  });
}

}  // namespace
}  // namespace stretto::testing
