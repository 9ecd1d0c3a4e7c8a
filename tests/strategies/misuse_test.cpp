// Each mistake gets an error that says what to change.
#include "stretto/strategies/layers.hpp"
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

void expect_refusal(const std::string& advice, const std::function<void()>& mistake) {
  EXPECT_THAT(mistake, ThrowsMessage<std::exception>(HasSubstr(advice)));
}

TEST(Misuse, AStepWithNoBackwardIsRefusedAndTheEngineGoesOn) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, Sgd{}, options);
    expect_refusal("call Engine::backward first", [&] { engine.step(); });
    engine.backward(loss_of(net->forward(rows(2, 0))), 2);
    EXPECT_EQ(engine.step().step, 1);
  });
}

TEST(Misuse, AGroupThatMatchesNothingIsRefused) {
  on_every_layout([](const World& world, EngineOptions options) {
    options.groups = {{.matches = [](auto& parameter) { return parameter.name == "bais"; }}};
    const auto net = make(three_blocks);
    expect_refusal("matches no parameter",
                   [&] { const Engine engine(world, *net, Sgd{}, options); });
  });
}

TEST(Misuse, AShardedParameterHasNoMemoryToPointTo) {
  on_ranks(2, [](World& world) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, Sgd{});
    const at::Tensor weight = net->named_parameters()["b.up.weight"];
    std::ostringstream file;
    expect_refusal("the engine's copy_to", [&] { torch::save(net, file); });
    weight.sum();
    expect_refusal("use its clone()", [&] { weight.data_ptr(); });
    engine.backward(loss_of(net->forward(rows(2, 0))), 2);
    EXPECT_FALSE(engine.step().skipped);
  });
}

void expect_models_to_differ(const ::testing::Matcher<std::string>& report,
                             const std::function<Piece::Forward(Piece&, bool is_odd)>& build) {
  fails_on_ranks(2, AllOf(HasSubstr("rank 0"), HasSubstr("rank 1"), report), [&](World& world) {
    const auto net = make([&](Piece& self) { return build(self, world.rank() == 1); });
    const Engine engine(world, *net, Sgd{});
    ADD_FAILURE() << "the engine was made";
  });
}

TEST(Misuse, ModelsThatDifferBetweenRanksAreNamed) {
  expect_models_to_differ(
      AllOf(HasSubstr("[3, 4]"), HasSubstr("[4, 3]")),
      [](Piece& net, bool odd) { return net.linear("layer", odd ? 3 : 4, odd ? 4 : 3); });
  expect_models_to_differ(HasSubstr("extra.weight"), [](Piece& net, bool odd) {
    auto layer = net.linear("layer");
    return odd ? net.linear("extra") : layer;
  });
  expect_models_to_differ(HasSubstr("frozen"), [](Piece& net, bool odd) {
    auto layer = net.linear("layer");
    net.parameters()[0].set_requires_grad(odd);
    return layer;
  });
}

TEST(Misuse, SettingsThatDifferBetweenRanksAreNamed) {
  fails_on_ranks(2, AllOf(HasSubstr("ddp"), HasSubstr("zero1")), [](World& world) {
    const auto net = make(three_blocks);
    const Engine engine(world, *net, Sgd{}, {.sharding = all_modes.at(world.rank())});
  });
}

TEST(Misuse, ACollectiveWhileAPeerStillWorksIsNamed) {
  fails_on_ranks(2, AllOf(HasSubstr("barrier"), HasSubstr("unit \"a\"")), [](World& world) {
    const auto net = make(three_blocks);
    const Engine engine(world, *net, Sgd{});
    if (world.rank() == 0) net->forward(rows(2, 0));
    world.barrier();
  });
}

TEST(Misuse, ARankThatLeavesWithoutFinishIsNamed) {
  fails_on_ranks(2, HasSubstr("rank 1"), [](World& world) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, Sgd{});
    for (int step = world.rank(); step < 2; ++step) {
      engine.backward(loss_of(net->forward(rows(2, 0))), 2);
      engine.step();
    }
  });
}

TEST(Misuse, MistakesOfOneRankAreRefused) {
  on_ranks(1, [](World& world) {
    const auto net = make(three_blocks);
    expect_refusal("lr is -1", [&] { const Engine engine(world, *net, Sgd{.lr = -1}); });
    expect_refusal("do not divide",
                   [&] { const Engine engine(world, *net, Sgd{}, {.shard_group = 2}); });
    torch::nn::Module empty;
    expect_refusal("no parameter to train", [&] { const Engine engine(world, empty, Sgd{}); });

    Engine engine(world, *net, Sgd{});
    expect_refusal("already belongs", [&] { const Engine second(world, *net, Sgd{}); });
    expect_refusal("summed to one number", [&] { engine.backward(net->forward(rows(2, 0)), 2); });
    expect_refusal("NoGradGuard", [&] { engine.backward(torch::ones({}), 2); });
    expect_refusal("names look like", [&] { engine.get_parameter("stem"); });
    expect_refusal("has the shape [12]", [&] { engine.set_parameter("stem.bias", rows(2, 0)); });
    expect_refusal("Blueprint", [&] { engine.forward({rows(2, 0)}); });

    engine.backward(loss_of(net->forward(rows(2, 0))), 2);
    loss_of(net->forward(rows(2, 0))).backward();
    expect_refusal("use one kind", [&] { engine.step(); });
    net->to(at::kDouble);
    expect_refusal("before making the engine", [&] { engine.step(); });
  });
}

TEST(Misuse, TensorRanksCannotUseGradientsOrWriteWeights) {
  on_ranks(2, [](World& world) {
    Linear layer(width, 4, {.split = Split::columns});
    Engine engine(world, *layer, Sgd{}, {.tensor = {2}});
    engine.backward(loss_of(layer->forward(rows(2, 0))), 2);
    const at::Tensor weight = layer->parameters().front();
    expect_refusal("no rank has the whole model", [&] { weight.grad().norm(); });
    expect_refusal("no rank has the whole model", [&] { weight.data().zero_(); });
    EXPECT_FALSE(engine.step().skipped);
  });
}

TEST(Misuse, ARecomputedUnitThatChangesItsInputIsRefused) {
  on_ranks(1, [](World& world) {
    const auto net = make([](Piece& self) {
      return self.unit("doubling", [](Piece& unit) {
        return [layer = unit.linear("layer")](const at::Tensor& x) { return layer(x.mul_(2)); };
      });
    });
    const Engine engine(world, *net, Sgd{}, {.recompute = true});
    expect_refusal("changed its input in place", [&] { net->forward(rows(2, 0)); });
  });
}

// A PackedSequence keeps its tensors private.
struct Packer : torch::nn::Module {
  auto forward(const at::Tensor& x) { return torch::nn::utils::rnn::pack_sequence({x * gain}); }
  at::Tensor gain = register_parameter("gain", torch::ones({width}));
};

TEST(Misuse, AUnitThatHidesItsOutputsIsRefused) {
  on_ranks(1, [](World& world) {
    for (const bool recompute : {false, true}) {
      torch::nn::Module net;
      const auto packer = net.register_module("packer", Unit<Packer>());
      const Engine engine(world, net, Sgd{}, {.recompute = recompute});
      expect_refusal("unit \"packer\" returned no tensor", [&] { packer->forward(rows(2, 0)); });
    }
  });
}

TEST(Misuse, AGraphMayOutliveItsEngine) {
  on_ranks(2, [](World& world) {
    const auto net = make(three_blocks);
    at::Tensor loss;
    {
      Engine engine(world, *net, Sgd{});
      loss = loss_of(net->forward(rows(2, 0)));
      engine.finish();
    }
    expect_refusal("sharded parameter", [&] { loss.backward(); });
  });
}

}  // namespace
}  // namespace stretto::testing
