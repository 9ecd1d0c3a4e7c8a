// How often `stretto train` draws its weights.
#include "apps/settings/inputs.hpp"
#include "apps/train/trainer.hpp"
#include "tests/strategies/harness.hpp"
#include "tests/support/operators.hpp"

namespace stretto::testing {
namespace {

/// By rank, the random numbers that a run puts in tensors.
at::Tensor draws_of(const World& world, const detail::TrainSettings& settings) {
  std::int64_t draws = 0;
  watch_operators(
      [&](std::string_view name, auto arguments) {
        if (name == "aten::normal_" || name == "aten::uniform_")
          draws += arguments[0].toTensor().numel();
      },
      [&] { detail::train(world, settings, /*on_terminal=*/false); });
  return world.all_gather(torch::scalar_tensor(draws, at::kLong));
}

TEST(InitialWeights, AreDrawnOnceInTheJobAndNeverWhenTheyAreLoaded) {
  on_ranks(4, [](World& world) {
    for (const std::string model : {"gpt2-tiny", "llama-tiny"}) {
      std::int64_t in_matrices = 0;
      for (const auto& [name, shape] : detail::open_model(model, {}).outline.parameters()) {
        if (shape.size() == 2) in_matrices += shape[0] * shape[1];
      }
      for (const auto& [pipeline, tensor] : {std::pair(1, 1), {1, 2}, {2, 2}}) {
        const auto out = folder() / fmt::format("{}-{}-{}", model, pipeline, tensor);
        detail::TrainSettings settings{.model = model,
                                       .steps = 2,
                                       .seq_len = 8,
                                       .global_batch = 4,
                                       .pipeline = pipeline,
                                       .tensor = tensor,
                                       .out = out,
                                       .stop_at = 1};
        const at::Tensor fresh = draws_of(world, settings);
        EXPECT_EQ(fresh.sum().item<std::int64_t>(), in_matrices);
        EXPECT_GT(fresh.min().item<std::int64_t>(), 0) << "a rank had no share of the work";

        settings.stop_at.reset();
        settings.resume = true;
        EXPECT_EQ(draws_of(world, settings).sum().item<std::int64_t>(), 0);

        settings.model = out / "model";
        settings.out.reset();
        settings.resume = false;
        EXPECT_EQ(draws_of(world, settings).sum().item<std::int64_t>(), 0);
      }
    }
  });
}

}  // namespace
}  // namespace stretto::testing
