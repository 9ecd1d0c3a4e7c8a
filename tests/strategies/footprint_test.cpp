// What a rank holds, as malloc counts it, and what it sends, against ZeRO's formulas.
#include <thread>

#include <malloc.h>

#include "stretto/strategies/engine/engine_access.hpp"
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

constexpr int blocks = 24;
constexpr std::int64_t features = 384;
constexpr double block_elements = features * features;
constexpr double elements = blocks * block_elements;

double heap_bytes() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it locks each arena, once malloc has been used.
  const struct mallinfo heap = mallinfo();
  return static_cast<double>(heap.uordblks) + heap.hblkhd;
}

struct Square : Block {
  explicit Square(bool trains, double& peak_bytes)
      : weight(register_parameter("weight", torch::eye(features), trains)), peak_bytes(peak_bytes) {
    sample();
  }
  Tensors forward(const Tensors& inputs) override {
    sample();
    const at::Tensor output = inputs[0].mm(weight);
    if (output.requires_grad()) output.register_hook([this](const at::Tensor&) { sample(); });
    return {output};
  }
  void sample() { peak_bytes = std::max(peak_bytes, heap_bytes()); }

  at::Tensor weight;
  double& peak_bytes;
};

struct Footprint {
  double held_bytes = 0;
  double peak_bytes = 0;
  double sent_bytes = 0;
};

// A rank serves its shards until every peer has dropped its engine too.
void drop_and_await_shards(std::optional<Engine>& engine) {
  detail::ShardedModel& model = detail::EngineAccess::model(engine.value());
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> shards;
  shards.reserve(model.table().flats.size());
  for (std::size_t flat = 0; flat < model.table().flats.size(); ++flat) {
    shards.push_back(model.weights().master(flat).storage().getWeakStorageImpl());
  }
  engine.reset();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!std::ranges::all_of(shards, [](const auto& each) { return each.expired(); })) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline) << "the shards were never freed";
    std::this_thread::yield();
  }
}

Footprint measure(const World& world, const Optimizer& optimizer, const EngineOptions& options,
                  int trained_blocks = blocks) {
  Footprint footprint;
  Blueprint model;
  for (int index = 0; index < blocks; ++index) {
    model.blocks.push_back({std::to_string(index), [&, index] {
                              return std::make_shared<Square>(index < trained_blocks,
                                                              footprint.peak_bytes);
                            }});
  }
  world.barrier();
  const double before = heap_bytes();
  std::optional<Engine> held;
  Engine& engine = held.emplace(world, model, optimizer, options);
  for (int step = 0; step < 2; ++step) {
    const double sent = sent_bytes(world);
    engine.backward(loss_of(engine.forward({rows(1, 0, features)})[0]), 1);
    engine.step();
    engine.finish();  // The new weights may still be on their way.
    footprint.sent_bytes = sent_bytes(world) - sent;
  }
  footprint.held_bytes = heap_bytes() - before;
  footprint.peak_bytes -= before;
  drop_and_await_shards(held);
  return footprint;
}

// UCX and the matrix kernels allocate once, on first use.
void warm_up(const World& world, const EngineOptions& options) { measure(world, Sgd{}, options); }

TEST(Footprint, FollowsZerosFormulas) {
  on_every_layout([](const World& world, EngineOptions options) {
    const Sharding mode = options.sharding;
    const int group = options.shard_group > 0 ? options.shard_group : world.size();
    const double shards = mode == Sharding::ddp ? 1 : group;
    const bool cuts_gradients = shards > 1 && mode >= Sharding::zero2;
    const bool cuts_parameters = shards > 1 && mode == Sharding::fsdp;
    for (const Precision precision : {Precision::fp32, Precision::bf16}) {
      options.precision = precision;
      if (mode == Sharding::ddp) warm_up(world, options);
      const Footprint found = measure(world, AdamW{}, options);

      const double parameter = precision == Precision::fp32 ? 4 : 2;
      const double state = precision == Precision::fp32 ? 8 : 12;
      // What is cut is borrowed whole, in two buffers of one unit each.
      auto held = [&](double bytes, bool is_cut) {
        return bytes * (is_cut ? (elements / shards) + (2 * block_elements) : elements);
      };
      const double expected =
          held(parameter, cuts_parameters) + held(4, cuts_gradients) + (state * elements / shards);
      // Shards of the gradient are held only from backward to the step.
      const double passing = cuts_gradients ? 4 * elements / shards : 0;
      EXPECT_NEAR(found.held_bytes, expected - passing, 0.05 * expected);
      EXPECT_NEAR(found.peak_bytes, expected, 0.05 * expected);

      // Backward finds the last two units still gathered.
      const double gathered = cuts_parameters ? (2 * elements) - (2 * block_elements) : elements;
      const double replicas = world.size() / shards;
      const double traffic = ((shards - 1) / shards * ((4 * elements) + (parameter * gathered))) +
                             (2 * (replicas - 1) / replicas * 4 * elements / shards);
      EXPECT_NEAR(found.sent_bytes, traffic, 0.001 * traffic);
    }
  });
}

TEST(Footprint, NoRankEverHoldsAsMuchAsTheWholeModel) {
  on_ranks(4, [](World& world) {
    warm_up(world, {});
    EXPECT_LT(measure(world, Sgd{}, {}).peak_bytes, 0.8 * 4 * elements);
  });
}

TEST(Footprint, FrozenUnitsHaveNoGradientOrStateAndAreFreedInBackward) {
  on_ranks(4, [](World& world) {
    warm_up(world, {});
    const double expected =
        (4 * elements / 4) + (12 * block_elements / 4) + (3 * 4 * block_elements);
    EXPECT_NEAR(measure(world, AdamW{}, {}, 1).peak_bytes, expected, 0.15 * expected);
  });
}

}  // namespace
}  // namespace stretto::testing
