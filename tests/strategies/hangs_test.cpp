// Programs whose ranks do not all do the same, and that have hung other trainers.
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

void fails_in_every_mode(const ::testing::Matcher<std::string>& output,
                         const std::function<void(const World&, const EngineOptions&)>& body) {
  for (const int ranks : {2, 3, 4}) {
    for (const Sharding sharding : all_modes) {
      fails_on_ranks(ranks, output, [&](World& world) { body(world, {.sharding = sharding}); });
    }
  }
}

TEST(Hangs, ARankWithFewerBatchesServesTheOthersFromFinish) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    const auto net = make(three_blocks);
    const auto twin = make(three_blocks);
    torch::optim::SGD optimizer(twin->parameters(), 0.1);
    Engine engine(world, *net, Sgd{.lr = 0.1}, options);
    // Rank 0 has 3 batches, rank 1 has 2, and rank 3 has none.
    for (int step = 0; step < 3; ++step) {
      const int workers = std::min(world.size(), 3 - step);
      optimizer.zero_grad();
      for (int rank = 0; rank < workers; ++rank) {
        (loss_of(twin->forward(rows(2, (step * 10) + rank))) / (2 * workers)).backward();
      }
      optimizer.step();
      if (world.rank() >= workers) continue;
      engine.backward(loss_of(net->forward(rows(2, (step * 10) + world.rank()))), 2);
      EXPECT_EQ(engine.step().count, 2 * workers);
    }
    engine.finish();
    for (const auto& named : twin->named_parameters()) {
      EXPECT_TRUE(engine.get_parameter(named.key()).allclose(*named, 0, 1e-6)) << named.key();
    }
  });
}

TEST(Hangs, OneRankMayEvaluateAlone) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, Sgd{}, options);
    if (world.rank() == world.size() - 1) {
      const torch::NoGradGuard no_grad;
      EXPECT_TRUE(net->forward(rows(3, 0)).equal(make(three_blocks)->forward(rows(3, 0))));
      EXPECT_EQ(engine.get_parameter("a.up.bias").numel(), 2 * width);
    }
    engine.finish();
  });
}

TEST(Hangs, RanksMayTakeDifferentBranchesInsideAUnit) {
  const Build build = [](Piece& net) {
    auto branching = [](Piece& self) {
      return [left = self.linear("left"), right = self.linear("right")](const at::Tensor& x) {
        if (x.size(0) == 1) return x;
        return x.size(0) == 2 ? left(x) : x.size(0) == 3 ? right(x) : left(right(x));
      };
    };
    return in_turn(
        {net.unit("first", branching), net.linear("between"), net.unit("last", branching)});
  };
  for (const bool recompute : {false, true}) {
    expect_one_process_numbers_on_every_layout({.build = build}, {.recompute = recompute});
  }
}

void call_units(const World& world, const EngineOptions& options, const std::string& usual,
                const std::string& odd) {
  const auto net = make([&](Piece& self) {
    const std::array units{self.block("a"), self.block("b"), self.block("c")};
    std::vector<Piece::Forward> called;
    for (const char name : world.rank() == 1 ? odd : usual) called.push_back(units.at(name - 'a'));
    return in_turn(called);
  });
  Engine engine(world, *net, Sgd{}, options);
  engine.backward(loss_of(net->forward(rows(2, 0))), 2);
  engine.step();
  ADD_FAILURE() << "the step was taken";
}

auto names_rank_1_and_a_neighbour() {
  return AllOf(HasSubstr("rank 1"), ::testing::ContainsRegex("rank [02]"));
}

TEST(Hangs, ARankThatCallsAnotherUnitIsNamed) {
  fails_in_every_mode(
      AllOf(names_rank_1_and_a_neighbour(), HasSubstr("unit \"b\""), HasSubstr("unit \"c\"")),
      [](auto& world, auto& options) { call_units(world, options, "ab", "ac"); });
}

TEST(Hangs, ARankThatCallsAUnitMoreOftenIsNamed) {
  fails_in_every_mode(AllOf(names_rank_1_and_a_neighbour(), HasSubstr("unit \"b\"")),
                      [](auto& world, auto& options) { call_units(world, options, "ab", "abb"); });
}

// The last rank meets the fault inside a unit, while transfers are under way.
void expect_all_to_learn(const std::string& cause, bool in_backward,
                         const std::function<void()>& fault) {
  for (int ranks = 1; ranks <= 4; ++ranks) {
    for (const Sharding sharding : all_modes) {
      const std::string culprit = "rank " + std::to_string(ranks - 1);
      fails_on_ranks(ranks, AllOf(HasSubstr(culprit), HasSubstr(cause)), [&](World& world) {
        const auto net = make([&](Piece& self) {
          auto faulty = self.unit("faulty", [&](Piece& unit) {
            return [&, layer = unit.linear("layer")](const at::Tensor& x) {
              at::Tensor y = layer(x);
              if (world.rank() != ranks - 1) return y;
              if (!in_backward) fault();
              y.register_hook([&](const at::Tensor& /*gradient*/) { fault(); });
              return y;
            };
          });
          return in_turn({self.block("first"), faulty, self.block("last")});
        });
        Engine engine(world, *net, Sgd{}, {.sharding = sharding});
        engine.backward(loss_of(net->forward(rows(2, 0))), 2);
        engine.step();
        ADD_FAILURE() << "the step was taken";
      });
    }
  }
}

TEST(Hangs, AnExceptionInBackwardEndsTheJobWithItsCause) {
  expect_all_to_learn("a bad sample", true, [] { throw std::runtime_error("a bad sample"); });
}

TEST(Hangs, RunningOutOfMemoryInForwardEndsTheJobWithItsCause) {
  expect_all_to_learn("allocate memory", false, [] { torch::empty({std::int64_t{1} << 58}); });
}

TEST(Hangs, ANanOnOneRankMakesAllSkipTheStep) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    const Case test{.microbatches = {3}, .steps = 1, .optimizer = AdamW{.lr = 0.01}};
    const auto net = make(test.build);
    Engine engine(world, *net, test.optimizer, options);
    const double factor = world.rank() == world.size() - 1 ? NAN : 1;
    engine.backward(loss_of(net->forward(rows(2, 0) * factor)), 2);
    EXPECT_TRUE(engine.step().skipped);

    if (world.rank() == 0) engine.backward(loss_of(net->forward(rows(3, 100))), 3);
    EXPECT_FALSE(engine.step().skipped);
    for (const auto& [name, value] : train_alone(test, options).weights) {
      EXPECT_TRUE(engine.get_parameter(name).allclose(value, 0, 1e-5)) << name;
    }
  });
}

TEST(Hangs, TwoEnginesShareAProcessAndAGraph) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    const auto critic = make(three_blocks);
    const auto maker = make(three_blocks);
    Engine critic_engine(world, *critic, Sgd{.lr = 0.1}, options);
    Engine maker_engine(world, *maker, Sgd{.lr = 0.1}, options);
    if (world.rank() == 0) {
      maker_engine.backward(loss_of(critic->forward(maker->forward(rows(2, 0)))), 2);
      critic_engine.zero_grad();
      maker_engine.step();
      critic_engine.backward(loss_of(critic->forward(rows(3, 1))), 3);
      critic_engine.step();
    }
    maker_engine.finish();

    auto expect_stepped = [](Engine& engine, const Piece& twin) {
      for (const auto& named : twin.named_parameters()) {
        const at::Tensor expected = *named - 0.1 * named->grad();
        EXPECT_TRUE(engine.get_parameter(named.key()).allclose(expected, 0, 1e-6)) << named.key();
      }
    };
    const auto critic_twin = make(three_blocks);
    const auto maker_twin = make(three_blocks);
    (loss_of(critic_twin->forward(maker_twin->forward(rows(2, 0)))) / 2).backward();
    expect_stepped(maker_engine, *maker_twin);
    critic_twin->zero_grad();
    (loss_of(critic_twin->forward(rows(3, 1))) / 3).backward();
    expect_stepped(critic_engine, *critic_twin);
  });
}

}  // namespace
}  // namespace stretto::testing
