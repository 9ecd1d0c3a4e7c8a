// What waits for the last microbatch and what stays in memory: automatic and hybrid sharding.
// tests/cli/test_train_memory.py holds real processes to their budgets.
#include <random>

#include "stretto/strategies/engine/engine_access.hpp"
#include "stretto/training/checkpointer.hpp"
#include "tests/strategies/split_model.hpp"

namespace stretto::testing {
namespace {

using detail::Residencies;
using detail::UnitCosts;
using detail::Workload;

EngineOptions automatic(EngineOptions options = {}) {
  options.sharding = Sharding::automatic;
  options.report = quietly;
  return options;
}

constexpr UnitCosts layer{.weight_bytes = 100,
                          .gradient_bytes = 100,
                          .activation_bytes = 100,
                          .gathered_bytes = 50,
                          .reduced_bytes = 50,
                          .calls = 4,
                          .passes = 4,
                          .forward_seconds = 1};

TEST(Residency, SpendsOnWhatHoldsTheStepUp) {
  const Workload units(3, layer);
  EXPECT_EQ(detail::choose_residencies(units, 300, 1e9), Residencies(3));
  EXPECT_EQ(detail::choose_residencies(units, 300, 1),
            Residencies(3, {.keeps_weights = true, .recomputes = true}));
  EXPECT_EQ(detail::choose_residencies(units, 900, 1), Residencies(3, {true, true, false}));
  EXPECT_EQ(detail::choose_residencies(units, -1, 1), Residencies(3, {.recomputes = true}));
}

TEST(Residency, KeepsEarlierDeferralsWhileTheyFit) {
  const Workload units(2, layer);
  const Residencies earlier{{.defers_reduction = true}, {}};
  EXPECT_EQ(detail::choose_residencies(units, 1000, 1, earlier),
            (Residencies{{true, true, false}, {true, false, false}}));
  EXPECT_EQ(detail::choose_residencies(units, 99, 1, earlier), detail::leanest(units));
}

TEST(Residency, NeverTakesMoreThanTheRoom) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same cases each time.
  const auto draw = [&] { return static_cast<double>(random() % 4 * (random() % 100)); };
  for (int round = 0; round < 500; ++round) {
    Workload units(1 + (random() % 12));
    for (UnitCosts& unit : units) {
      boost::pfr::for_each_field(unit, [&](double& field) { field = draw(); });
      unit.shared_weight_bytes = unit.weight_bytes;
      unit.shared_gradient_bytes = unit.gradient_bytes;
    }
    const double room = 10 * draw();
    const Residencies choices = detail::choose_residencies(units, room, 1 + draw());
    EXPECT_LE(detail::extra_bytes(units, choices).total(), room);
  }
}

TEST(AutoSharding, EveryChoiceGivesTheNumbersOfOneProcess) {
  on_every_layout([](const World& world, const EngineOptions& layout) {
    const auto seed = static_cast<std::uint64_t>(layout.sharding);
    const Case test{.microbatches = {3, 1, 2, 4, 2, 5, 1, 1, 2},
                    .steps = 4,
                    .accumulates = seed % 2 == 0,
                    .after_step = shuffling_residencies(seed)};
    expect_one_process_numbers(
        world, test,
        automatic({.shard_group = layout.shard_group, .clip = 0.5, .offload = seed >= 2}));
  });
}

TEST(AutoSharding, ComposesWithPipelineAndTensorRanks) {
  on_ranks(4, [](World& world) {
    for (const std::uint64_t budget : {std::uint64_t{0}, std::uint64_t{1} << 40}) {
      expect_plain_numbers(world, automatic({.tensor = {2}, .memory_bytes = budget}));
      for (const PipelineSchedule schedule : all_schedules) {
        expect_plain_numbers(world, automatic({.pipeline = {2, schedule}, .memory_bytes = budget}));
      }
    }
  });
}

TEST(AutoSharding, WithRoomGathersAndReducesOnceAStep) {
  on_ranks(2, [](World& world) {
    const double once = bytes_of_a_step(world, {.sharding = Sharding::zero2}, 1);
    EXPECT_NEAR(bytes_of_a_step(world, automatic(), 8), once, 0.001 * once);
    EXPECT_NEAR(bytes_of_a_step(world, automatic({.memory_bytes = 1ULL << 40}), 8), once,
                0.001 * once);
    EXPECT_LT(once, 0.13 * bytes_of_a_step(world, {}, 8));
  });
}

TEST(AutoSharding, ReportsItsChoiceOnceOrWhatWouldFit) {
  on_ranks(2, [](World& world) {
    std::vector<std::string> lines;
    EngineOptions options = automatic();
    options.report = [&](const std::string& line) { lines.push_back(line); };
    train(world, {}, options);
    ASSERT_EQ(lines.size(), world.rank() == 0 ? 1 : 0);
    for (const std::string& line : lines) {
      EXPECT_THAT(line, HasSubstr("3 of 3 units stay gathered, 4 of 4 reduce after the last"));
    }

    options.memory_bytes = 1 << 20;
    EXPECT_THAT([&] { train(world, {}, options); },
                ThrowsMessage<OverBudget>(::testing::ContainsRegex("in 1MiB .* needs [0-9]+MiB")));
    options.sharding = Sharding::fsdp;
    EXPECT_THAT([&] { train(world, {}, options); },
                ThrowsMessage<UsageError>(HasSubstr("needs automatic sharding")));
  });
}

TEST(HybridSharding, CrossesBetweenItsGroupsOnceAStep) {
  on_ranks(4, [](World& world) {
    const World pair = world.subset({world.rank() / 2 * 2, (world.rank() / 2 * 2) + 1});
    for (const Sharding sharding : {Sharding::zero1, Sharding::zero2, Sharding::fsdp}) {
      const auto crossing = [&](int microbatches) {
        return bytes_of_a_step(world, {.sharding = sharding, .shard_group = 2}, microbatches) -
               bytes_of_a_step(pair, {.sharding = sharding}, microbatches);
      };
      const double once = crossing(1);
      EXPECT_GT(once, 1e6);
      EXPECT_NEAR(crossing(4), once, 0.001 * once);
    }
  });
}

/// The steps have these numbers of microbatches on each rank, so that the last pass comes sooner
/// and later than was expected.
History train_varying(const World& world, const EngineOptions& options, const std::string& name,
                      std::int64_t last) {
  constexpr std::array passes{3, 1, 4, 2, 3};
  const auto net = make(three_blocks);
  Engine engine(world, *net, AdamW{.lr = 0.01}, options);
  Checkpointer checkpointer(engine, {.folder = folder() / name});
  for (std::int64_t step = checkpointer.restore(); step < last; ++step) {
    for (int pass = 0; pass < passes.at(step); ++pass) {
      engine.backward(loss_of(net->forward(rows(2, (step * 100) + (pass * 10L) + world.rank()))),
                      2);
    }
    engine.step();
    EXPECT_TRUE(checkpointer.step());
  }
  checkpointer.save();
  History history;
  for (const auto& [key, shape] : engine.parameters())
    history.weights[key] = engine.get_parameter(key);
  return history;
}

TEST(AutoSharding, ARunThatIsResumedSumsInTheSameOrder) {
  on_ranks(4, [](World& world) {
    int runs = 0;
    const auto fresh = [&] { return std::to_string(++runs); };
    const History plain = train_varying(world, {}, fresh(), 5);
    for (const EngineOptions& options :
         {EngineOptions{.shard_group = 2}, automatic(), automatic({.memory_bytes = 1ULL << 40})}) {
      const History unbroken = train_varying(world, options, fresh(), 5);
      expect_same(unbroken, plain, 1e-5);
      for (const int stop : {1, 2}) {
        const std::string name = fresh();
        train_varying(world, options, name, stop);
        expect_same(train_varying(world, options, name, 5), unbroken, 0);
      }
      const std::string name = fresh();
      train_varying(world, options, name, 2);
      expect_same(train_varying(world, {}, name, 5), plain, 1e-5);
    }
  });
}

}  // namespace
}  // namespace stretto::testing
