// Pipelines on real ranks.
#include <ATen/record_function.h>

#include "tests/strategies/split_model.hpp"

namespace stretto::testing {
namespace {

using enum PipelineSchedule;

TEST(Pipeline, EveryScheduleWithEveryShardingGivesThePlainNumbers) {
  on_ranks(4, [](World& world) {
    for (const PipelineSchedule schedule : all_schedules) {
      for (const Sharding sharding : all_modes) {
        expect_plain_numbers(world, {.sharding = sharding, .pipeline = {2, schedule}});
      }
    }
  });
}

TEST(Pipeline, AnyNumberOfMicrobatchesAndRunsFeedsOneStep) {
  on_ranks(4, [](World& world) {
    for (const PipelineSchedule schedule : all_schedules) {
      for (const auto& runs : {std::vector<std::int64_t>{1}, {9}, {3, 0, 2}}) {
        expect_plain_numbers(world, {.pipeline = {4, schedule}}, {.runs = runs});
        expect_plain_numbers(world, {.pipeline = {2, schedule}}, {.runs = runs});
      }
    }
  });
}

TEST(Pipeline, StagesByHandAndRecomputationGiveThePlainNumbers) {
  on_ranks(3, [](World& world) {
    expect_plain_numbers(world, {.pipeline = {.ranks = 3, .blocks_per_stage = {1, 6, 1}}});
    expect_plain_numbers(world, {.pipeline = {3, zero_bubble}, .recompute = true});
  });
}

TEST(Pipeline, DropoutAndOverlapChangeNothing) {
  on_ranks(4, [](World& world) {
    const History alone = train_split(world.subset({world.rank()}), {}, {.dropout = 0.3});
    for (const PipelineSchedule schedule : all_schedules) {
      const History found = train_split(world, {.pipeline = {2, schedule}}, {.dropout = 0.3});
      expect_same(found, alone, 1e-5);
      expect_same(
          train_split(world, {.pipeline = {2, schedule}, .overlap = false}, {.dropout = 0.3}),
          found, 0);
    }
  });
}

// 't' trains, 'f' is frozen, 'n' has no parameter, and '0' has an infinite gradient.
struct Root : Block {
  explicit Root(char kind) : offset(torch::full({width}, kind == '0' ? 0.0 : 2.0)) {
    if (kind != 'n') register_parameter("offset", offset, kind != 'f');
  }
  Tensors forward(const Tensors& inputs) override { return {(inputs[0] + offset.sqrt()).sin()}; }
  at::Tensor offset;
};

// One step on three microbatches.
History step_roots(const World& world, const std::string& kinds, const EngineOptions& options) {
  Blueprint model;
  for (const char kind : kinds) {
    model.blocks.push_back(
        {std::to_string(model.blocks.size()), [kind] { return std::make_shared<Root>(kind); }});
  }
  Engine engine(world, model, Sgd{.lr = 0.1}, options);
  engine.run({3, [](std::int64_t index) { return Microbatch{{rows(2, index)}, {}}; }},
             [](const Tensors& outputs, const Tensors&) { return Loss{loss_of(outputs[0]), 2}; });
  History history{.steps = {engine.step()}};
  for (const auto& [name, shape] : engine.parameters()) {
    history.weights[name] = engine.get_parameter(name);
  }
  return history;
}

TEST(Pipeline, AStageMayBeFrozenOrHaveNoParameter) {
  on_ranks(4, [](World& world) {
    for (const std::string kinds : {"fftt", "ttff", "nntt", "ttnn"}) {
      const History alone = step_roots(world.subset({world.rank()}), kinds, {});
      for (const PipelineSchedule schedule : all_schedules) {
        expect_same(step_roots(world, kinds, {.pipeline = {2, schedule}}), alone, 1e-5);
      }
    }
  });
}

TEST(Pipeline, AGradientThatIsNotFiniteInOneStageMakesAllSkipTheStep) {
  on_ranks(4, [](World& world) {
    for (const PipelineSchedule schedule : all_schedules) {
      const History history = step_roots(world, "0ttt", {.pipeline = {2, schedule}});
      EXPECT_TRUE(history.steps[0].skipped);
      EXPECT_TRUE(history.weights.at("3.offset").eq(2).all().item<bool>());
    }
  });
}

TEST(Pipeline, HalfPrecisionStaysClose) {
  on_ranks(2, [](World& world) {
    expect_plain_numbers(world, {.pipeline = {2, zero_bubble}, .precision = Precision::bf16},
                         {.tolerance = 0.05});
    expect_plain_numbers(world, {.pipeline = {2}, .precision = Precision::fp16},
                         {.tolerance = 0.005});
  });
}

TEST(Pipeline, EachRankBuildsOnlyItsBlocksAndTiedCopiesStayEqual) {
  on_ranks(2, [](World& world) {
    Blueprint model = split_model();
    std::vector<std::string> built;
    for (BlockFactory& block : model.blocks) {
      block.make = [&built, block] { return built.push_back(block.name), block.make(); };
    }
    Engine engine(world, model, AdamW{.lr = 0.1}, {.pipeline = {2}});
    EXPECT_EQ(fmt::format("{}", fmt::join(built, " ")),
              world.rank() == 0 ? "in 0 1 2" : "3 4 5 out");
    const auto own = engine.module().parameters();
    const at::Tensor copy = world.rank() == 0 ? own.front() : own.back();
    const at::Tensor given = torch::full_like(copy, world.rank() + 0.25) * rows(11, 0);
    engine.set_parameter("out.head.weight", given);
    EXPECT_TRUE(copy.equal(world.all_gather(given)[0]));
    for (int step = 0; step < 3; ++step) {
      engine.run(token_batch(2), token_loss(engine));
      engine.step();
      const at::Tensor both = world.all_gather(copy);
      EXPECT_TRUE(both[0].equal(both[1]));
    }
  });
}

TEST(Pipeline, ForwardGivesEveryStageTheOutputs) {
  on_ranks(2, [](World& world) {
    Engine alone(world.subset({world.rank()}), split_model(), Sgd{});
    Engine split(world, split_model(), Sgd{}, {.pipeline = {2, interleaved}});
    const Tensors inputs = token_batch(1).load(0).inputs;
    EXPECT_TRUE(split.forward(inputs)[0].equal(alone.forward(inputs)[0]));
  });
}

TEST(Pipeline, ZeroBubbleDoesNoProductTwice) {
  on_ranks(2, [](World& world) {
    static int products = 0;
    const auto callback = at::addThreadLocalCallback(at::RecordFunctionCallback(
        [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
          const std::string_view name = call.name();
          if (name == "aten::mm" || name == "aten::addmm") ++products;
          return nullptr;
        }));
    train_split(world, {.pipeline = {2, one_f_one_b}});
    const int whole = std::exchange(products, 0);
    train_split(world, {.pipeline = {2, zero_bubble}});
    at::removeCallback(callback);
    EXPECT_GT(whole, 0);
    EXPECT_LE(products, whole);
  });
}

TEST(Pipeline, MisuseSaysWhatToChange) {
  on_ranks(2, [](World& world) {
    const auto net = make(three_blocks);
    EXPECT_THAT([&] { Engine(world, *net, Sgd{}, {.pipeline = {2}}); },
                ThrowsMessage<UsageError>(HasSubstr("give it a Blueprint")));
    EXPECT_THAT([&] { Engine(world, split_model(), Sgd{}, {.pipeline = {3}}); },
                ThrowsMessage<UsageError>(HasSubstr("do not divide 2 ranks")));
    Engine engine(world, split_model(), Sgd{}, {.pipeline = {2}});
    EXPECT_THAT([&] { engine.backward(torch::ones({}), 1); },
                ThrowsMessage<UsageError>(HasSubstr("use Engine::run")));
  });
}

TEST(Pipeline, StagesThatDisagreeOnTheBatchAreNamed) {
  fails_on_ranks(2, AllOf(HasSubstr("2 microbatches"), HasSubstr("3 microbatches")),
                 [](World& world) {
                   Engine engine(world, split_model(), Sgd{}, {.pipeline = {2}});
                   engine.run(token_batch(2 + world.rank()), token_loss(engine));
                   engine.step();
                 });
}

TEST(Pipeline, AStageThatThrowsEndsTheOthers) {
  fails_on_ranks(3, HasSubstr("no such label"), [](World& world) {
    Engine engine(world, split_model(), Sgd{}, {.pipeline = {3}});
    engine.run(token_batch(6),
               [](auto&, auto&) -> Loss { throw std::runtime_error("no such label"); });
  });
}

}  // namespace
}  // namespace stretto::testing
