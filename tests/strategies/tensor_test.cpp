// Tensor parallelism on real ranks, alone and with the other kinds.
#include "tests/strategies/split_model.hpp"

namespace stretto::testing {
namespace {

TEST(TensorRanks, GiveThePlainNumbersWithTheSequenceWholeOrSplit) {
  on_ranks(4, [](World& world) {
    for (const bool splits_sequence : {false, true}) {
      expect_plain_numbers(world, {.tensor = {4, splits_sequence}});
      expect_plain_numbers(world, {.tensor = {2, splits_sequence}, .recompute = true});
      for (const Sharding sharding : all_modes) {
        expect_plain_numbers(world, {.sharding = sharding, .tensor = {2, splits_sequence}});
      }
    }
  });
}

TEST(TensorRanks, ComposeWithEveryScheduleAndShardingOnEightRanks) {
  on_ranks(8, [](World& world) {
    for (std::size_t index = 0; index < 8; ++index) {
      expect_plain_numbers(world, {.sharding = all_modes[index < 4 ? 3 : index % 4],
                                   .pipeline = {2, all_schedules[index % 4]},
                                   .tensor = {2, (index + (index / 4)) % 2 == 1}});
    }
  });
}

TEST(TensorRanks, FusedMatricesAreReadWholeAndCutAgainForOtherRanks) {
  on_ranks(4, [](World& world) {
    Engine two(world, split_model(), Sgd{}, {.tensor = {2}, .seed = 1});
    Engine four(world, split_model(), Sgd{}, {.tensor = {4}, .seed = 2});
    Engine alone(world.subset({world.rank()}), split_model(), Sgd{}, {.seed = 1});
    for (const auto& [name, shape] : two.parameters()) {
      EXPECT_TRUE(two.get_parameter(name).equal(alone.get_parameter(name))) << name;
      four.set_parameter(name, two.get_parameter(name));
    }
    const Tensors inputs = token_batch(1).load(0).inputs;
    const at::Tensor logits = join_split(four.mesh().tensor, four.forward(inputs)[0], -1);
    EXPECT_TRUE(logits.allclose(alone.forward(inputs)[0], 1e-5, 1e-5));
  });
}

struct Masks : Block {
  Tensors forward(const Tensors& inputs) override {
    const at::Tensor before = torch::dropout(inputs[0], 0.5, true);
    at::Tensor inside;
    {
      const SplitRandom random(*layer);
      inside = torch::dropout(inputs[0], 0.5, true);
    }
    return {before, inside, torch::dropout(inputs[0], 0.5, true)};
  }
  Linear layer = register_module("layer", Linear(4, 4, {.split = Split::columns}));
};

TEST(TensorRanks, DrawEqualMasksOnWholeActivationsAndDistinctOnSplitOnes) {
  on_ranks(2, [](World& world) {
    torch::manual_seed(world.rank());
    const Blueprint model{.blocks = {{"", [] { return std::make_shared<Masks>(); }}}};
    for (const bool splits_sequence : {false, true}) {
      Engine engine(world, model, Sgd{}, {.tensor = {2, splits_sequence}});
      const at::Tensor masks = world.all_gather(torch::stack(engine.forward({torch::ones({64})})));
      EXPECT_EQ(masks[0][0].equal(masks[1][0]), !splits_sequence);
      EXPECT_FALSE(masks[0][1].equal(masks[1][1]));
      EXPECT_EQ(masks[0][2].equal(masks[1][2]), !splits_sequence);
    }
  });
}

TEST(TensorRanks, RecomputationRepeatsTheirMasks) {
  on_ranks(2, [](World& world) {
    expect_same(train_split(world, {.tensor = {2}, .recompute = true}, {.dropout = 0.3}),
                train_split(world, {.tensor = {2}}, {.dropout = 0.3}), 1e-6);
  });
}

Piece::Forward split_mlp(Piece& net) {
  const Linear up = net.register_module("up", Linear(width, 7, {.split = Split::columns}));
  const Linear down = net.register_module("down", Linear(7, width, {.split = Split::rows}));
  return in_turn({net.block("a"),
                  [up, down](const at::Tensor& x) mutable {
                    return down.ptr()->forward(up.ptr()->forward(x).relu_());
                  },
                  net.linear("head")});
}

TEST(TensorRanks, WorkInTheUsersOwnLoopWithUnequalWork) {
  on_ranks(4, [](World& world) {
    const Case test{.build = split_mlp};
    const auto net = make(test.build);
    Engine engine(world, *net, test.optimizer, {.tensor = {2}});
    const World& data = engine.mesh().data;
    History history;
    for (int step = 1; step <= test.steps; ++step) {
      for (int index = data.rank(); index < std::ssize(test.microbatches); index += data.size()) {
        const std::int64_t count = test.microbatches[index];
        engine.backward(loss_of(net->forward(rows(count, (step * 100) + index))), count);
      }
      history.steps.push_back(engine.step());
    }
    for (const auto& [name, shape] : engine.parameters())
      history.weights[name] = engine.get_parameter(name);
    expect_same(history, train_alone(test, {}), test.tolerance);
  });
}

TEST(TensorRanks, TakeAPlanForLayersThatNameNoSplit) {
  on_ranks(2, [](World& world) {
    const Build build = [](Piece& net) {
      const Linear up = net.register_module("up", Linear(width, 7));
      const Linear down = net.register_module("down", Linear(7, width));
      return in_turn({[up, down](const at::Tensor& x) {
                        return down.ptr()->forward(up.ptr()->forward(x).tanh());
                      },
                      net.linear("head")});
    };
    const Case test{.build = build, .microbatches = {6}, .steps = 1};
    const auto train = [&](const std::map<std::string, std::string>& plan) {
      const auto net = make(build);
      Engine engine(world, *net, test.optimizer, {.tensor = {2}, .plan = plan});
      engine.backward(loss_of(net->forward(rows(6, 100))), 6);
      History history{.steps = {engine.step()}};
      for (const auto& [name, shape] : engine.parameters())
        history.weights[name] = engine.get_parameter(name);
      expect_same(history, train_alone(test, {}), test.tolerance);
    };
    train({{"u*", "colwise"}, {"down", "rowwise"}});
    train({{"up", "colwise_gather_output"}, {"down", "rowwise_split_input"}});
    for (const auto& [rule, cause] :
         {std::pair{"head", "cannot be split"}, {"nowhere", "matches no"}}) {
      const std::map<std::string, std::string> plan{{rule, "colwise"}};
      EXPECT_THAT([&] { train(plan); }, ThrowsMessage<UsageError>(HasSubstr(cause)));
    }
  });
}

TEST(TensorRanks, SplitTheSequenceOfAModelWithoutAnEmbedding) {
  on_ranks(2, [](World& world) {
    const Build build = [](Piece& net) { return in_turn({net.linear("stem"), split_mlp(net)}); };
    const auto net = make(build);
    const Case test{.build = build, .microbatches = {6}, .steps = 1};
    Engine engine(world, *net, test.optimizer, {.tensor = {2, true}});
    const at::Tensor part = net->forward(split_sequence(world, rows(6, 100)));
    engine.backward(loss_of(join_split(world, part, -2)), 6);
    History history{.steps = {engine.step()}};
    for (const auto& [name, shape] : engine.parameters())
      history.weights[name] = engine.get_parameter(name);
    expect_same(history, train_alone(test, {}), test.tolerance);
  });
}

TEST(TensorRanks, AMissingSplitOfTheSequenceIsFound) {
  on_ranks(2, [](World& world) {
    const auto first_forward = [&](const std::function<at::Tensor()>& input) {
      const auto net = make(split_mlp);
      const Engine engine(world, *net, Sgd{}, {.tensor = {2, true}});
      net->forward(input());
    };
    const auto is_refused = ThrowsMessage<UsageError>(HasSubstr("through split_sequence"));
    // As after dropout, the ranks' whole sequences differ.
    EXPECT_THAT([&] { first_forward([&] { return rows(6, world.rank()); }); }, is_refused);
    // Parts may be equal, and may be made before the engine.
    first_forward([&] { return split_sequence(world, torch::ones({6, width})); });
    first_forward([part = split_sequence(world, rows(6, 0))] { return part; });
    EXPECT_THAT([&] { first_forward([] { return rows(6, 0); }); }, is_refused);
  });
}

struct SplitMlp : Block {
  Tensors forward(const Tensors& inputs) override { return {down(up(inputs[0]))}; }
  Linear up = register_module("up", Linear(width, 4, {.split = Split::columns}));
  Linear down = register_module("down", Linear(4, width, {.split = Split::rows}));
};

TEST(TensorRanks, AndSoItIsInAPipeline) {
  on_ranks(4, [](World& world) {
    const auto block = [] { return std::make_shared<SplitMlp>(); };
    for (const bool splits : {false, true}) {
      Engine engine(world, {.blocks = {{"a", block}, {"b", block}}}, Sgd{},
                    {.pipeline = {2}, .tensor = {2, true}});
      const at::Tensor whole = rows(6, 0);
      const auto forward = [&] {
        return engine.forward({splits ? split_sequence(engine.mesh().tensor, whole) : whole});
      };
      if (splits) {
        EXPECT_EQ(forward().front().size(0), 3);
      } else {
        EXPECT_THAT(forward, ThrowsMessage<UsageError>(HasSubstr("through split_sequence")));
      }
    }
  });
}

TEST(TensorRanks, MisuseSaysWhatToChange) {
  on_ranks(3, [](World& world) {
    EXPECT_THAT(
        [&] { Engine(world, split_model(), Sgd{}, {.tensor = {3}}); },
        ThrowsMessage<UsageError>(HasSubstr("cannot share the 4 heads of \"0.fused.weight\"")));
    const auto net = make(three_blocks);
    EXPECT_THAT([&] { Engine(world, *net, Sgd{}, {.tensor = {3}}); },
                ThrowsMessage<UsageError>(HasSubstr("nothing to split")));
  });
  fails_on_ranks(2, HasSubstr("gave a split layer different inputs"), [](World& world) {
    const auto net = make(split_mlp);
    Engine engine(world, *net, Sgd{}, {.tensor = {2}});
    engine.backward(loss_of(net->forward(rows(2, world.rank()))), 2);
    engine.step();
  });
}

}  // namespace
}  // namespace stretto::testing
