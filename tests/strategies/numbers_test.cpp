// Models and batches on which other trainers have given wrong numbers.
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

Piece::Forward scale(Piece& owner, const std::string& name, std::int64_t elements) {
  const at::Tensor value = owner.register_parameter(name, torch::randn({elements}));
  return [=](const at::Tensor& x) { return x * (1 + value.sum() / 10); };
}

Piece::Forward multiply(Piece& owner, const at::Tensor& weight) {
  owner.register_parameter("weight", weight);
  return [=](const at::Tensor& x) { return x.matmul(weight).tanh(); };
}

TEST(Numbers, EveryItemWeighsTheSame) {
  expect_one_process_numbers_on_every_layout({.microbatches = {1, 9, 0}});
}

// As a mean over no items is.
TEST(Numbers, ACountOfZeroAddsNothingEvenIfItsLossIsNan) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    const Case test{.microbatches = {3}, .steps = 1};
    const auto net = make(test.build);
    Engine engine(world, *net, test.optimizer, options);
    engine.backward(loss_of(net->forward(rows(2, 0))) * NAN, 0);
    if (world.rank() == 0) engine.backward(loss_of(net->forward(rows(3, 100))), 3);
    const StepResult result = engine.step();
    const StepResult expected = train_alone(test, options).steps[0];
    EXPECT_NEAR(result.loss, expected.loss, 1e-5);
    EXPECT_NEAR(result.grad_norm, expected.grad_norm, 1e-5);
  });
}

TEST(Numbers, AStepThatCountsNothingIsSkipped) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, AdamW{}, options);
    const at::Tensor before = engine.get_parameter("b.up.weight");
    engine.backward(loss_of(net->forward(rows(2, 0))) * 0, 0);
    const StepResult result = engine.step();
    EXPECT_TRUE(result.skipped);
    EXPECT_EQ(result.loss, 0);
    EXPECT_TRUE(engine.get_parameter("b.up.weight").equal(before));
  });
}

TEST(Numbers, SeveralPassesAddUpAndAreScaledOnce) {
  for (const bool accumulates : {false, true}) {
    expect_one_process_numbers_on_every_layout(
        {.microbatches = {3, 3, 2, 1, 4, 2, 2, 5, 1}, .steps = 2, .accumulates = accumulates});
  }
}

TEST(Numbers, ALaterMicrobatchMayHaveAnotherLength) {
  auto as_sequence = [](const at::Tensor& x, int step, int index) {
    return x.unsqueeze(1).repeat({1, step + index, 1}) / (step + index);
  };
  expect_one_process_numbers_on_every_layout({.microbatches = {3, 3, 2}, .prepare = as_sequence});
}

TEST(Numbers, ASharedWeightHasOneValueAndCountsOnceInTheNorm) {
  const Build build = [](Piece& net) {
    const at::Tensor across = torch::randn({width, width}) / 3;
    auto holder = [](const at::Tensor& weight) {
      return [=](Piece& self) { return multiply(self, weight); };
    };
    auto first = net.unit("first", holder(across));
    auto middle = net.unit("middle", [&](Piece& self) {
      const at::Tensor within = torch::randn({width, width}) / 3;
      auto one = self.register_module("one", std::make_shared<Piece>(holder(within)));
      auto two = self.unit("two", holder(within));
      return [=](const at::Tensor& x) { return two(one->forward(x)); };
    });
    auto last = net.unit("last", holder(across));
    return [=](const at::Tensor& x) { return last(middle(first(x))); };
  };
  on_every_layout([&](const World& world, EngineOptions options) {
    options.clip = 0.05;
    const Case test{.build = build, .optimizer = AdamW{.lr = 0.01}};
    const History history = train(world, test, options);
    expect_same(history, train_alone(test, options), test.tolerance);
    EXPECT_GT(history.steps[0].grad_norm, options.clip);
    EXPECT_TRUE(history.weights.at("first.weight").equal(history.weights.at("last.weight")));
    const auto net = make(build);
    EXPECT_EQ(Engine(world, *net, Sgd{}, options).parameters().size(), 2);
  });
}

// The first element of a microbatch says whether it takes the rare branch.
Piece::Forward with_rare_branches(Piece& net) {
  auto branching = [](Piece& self) -> Piece::Forward {
    self.linear("never");
    return [usual = self.linear("usual"), rare = self.linear("rare")](const at::Tensor& x) {
      const bool is_rare = x[0][0].item<float>() > 0;
      return torch::cat({x.slice(1, 0, 1), (is_rare ? rare(x) : usual(x)).slice(1, 1).tanh()}, 1);
    };
  };
  return [outside = branching(net), first = net.unit("first", branching),
          second = net.unit("second", branching)](const at::Tensor& x) {
    return second(first(outside(x)));
  };
}

TEST(Numbers, AParameterThatNoRankUsesKeepsItsValueMomentsAndCount) {
  auto mark = [](const at::Tensor& x, int step, int index) {
    x[0][0] = step != 2 && index == 1 ? 1 : -1;
    return x;
  };
  expect_one_process_numbers_on_every_layout({.build = with_rare_branches,
                                              .microbatches = {3, 1, 2, 4},
                                              .optimizer = AdamW{.lr = 0.01, .weight_decay = 1},
                                              .prepare = mark});
}

TEST(Numbers, ParametersMayBeSmallerThanTheWorld) {
  const Build build = [](Piece& net) {
    std::vector parts{scale(net, "empty", 0), scale(net, "one", 1)};
    for (const int elements : {0, 1, 2, 3, 4, 5, 63, 65, 257}) {
      parts.push_back(net.unit("unit" + std::to_string(elements),
                               [=](Piece& self) { return scale(self, "value", elements); }));
    }
    return in_turn(parts);
  };
  expect_one_process_numbers_on_every_layout({.build = build, .microbatches = {2, 1, 3, 1}},
                                             {.clip = 0.1});
}

TEST(Numbers, FrozenWeightsGetNoGradientOrDecay) {
  const Build build = [](Piece& net) {
    auto forward = three_blocks(net);
    for (const auto& named : net.named_parameters())
      named->set_requires_grad(named.key() == "b.up.bias");
    return forward;
  };
  for (const bool recompute : {false, true}) {
    expect_one_process_numbers_on_every_layout(
        {.build = build, .optimizer = AdamW{.lr = 0.01, .weight_decay = 1}},
        {.recompute = recompute});
  }
}

TEST(Numbers, AUnitMayBeCalledTwiceBeforeBackward) {
  const Build build = [](Piece& net) {
    auto twice = net.block("twice");
    auto outer = net.unit("outer", [](Piece& self) {
      auto inner = self.block("inner");
      return in_turn({inner, self.linear("own"), inner});
    });
    return [=](const at::Tensor& x) { return twice(outer(twice(x))) + outer(x); };
  };
  for (const bool recompute : {false, true}) {
    expect_one_process_numbers_on_every_layout({.build = build, .optimizer = Sgd{.lr = 0.01}},
                                               {.recompute = recompute});
  }
}

TEST(Numbers, RecomputationDrawsTheSameDropoutMasks) {
  const Build build = [](Piece& net) {
    auto dropping = [](Piece& self) {
      return [layer = self.linear("layer")](const at::Tensor& x) {
        return torch::dropout(layer(x), 0.5, /*train=*/true);
      };
    };
    return in_turn({net.unit("first", dropping), net.unit("second", dropping)});
  };
  on_every_layout([&](const World& world, EngineOptions options) {
    const History kept = train(world, {.build = build}, options);
    options.recompute = true;
    expect_same(train(world, {.build = build}, options), kept, 0);
  });
}

TEST(Numbers, RecomputationFindsTheBuffersAsTheyWere) {
  const auto counting = [](Piece& unit) {
    return [layer = unit.linear("layer"), calls = unit.register_buffer("calls", torch::zeros({}))](
               const at::Tensor& x) { return layer(x) * calls.add_(0.25).clone(); };
  };
  const Case test{.build = [&](Piece& net) { return net.unit("counting", counting); }};
  on_ranks(1, [&](World& world) { expect_one_process_numbers(world, test, {.recompute = true}); });
}

TEST(Numbers, GroupsSeeTheOriginalNamesAndShapes) {
  const std::vector<ParameterGroup> groups{
      {.matches = [](auto& parameter) { return parameter.name.starts_with("b.up"); },
       .lr_scale = 0.25},
      {.matches = [](auto& parameter) { return parameter.shape.size() < 2; }, .weight_decay = 0}};
  expect_one_process_numbers_on_every_layout(
      {.optimizer = Sgd{.lr = 0.1, .weight_decay = 0.5}},
      {.groups = groups, .schedule = WarmupDecay{.warmup = 2, .steps = 4}});
}

TEST(Numbers, EveryOptimizerMatchesLibTorchs) {
  const TorchOptimizer rmsprop{
      .lr = 0.01, .weight_decay = 0.1, .make = [](Tensors pieces, double decay) {
        return std::make_unique<torch::optim::RMSprop>(
            pieces, torch::optim::RMSpropOptions().momentum(0.5).eps(1e-3).weight_decay(decay));
      }};
  const std::vector<Optimizer> optimizers{
      Adam{.lr = 0.01, .beta1 = 0.8, .eps = 1e-3, .weight_decay = 0.1},
      AdamW{.lr = 0.01, .beta2 = 0.9, .eps = 1e-3, .weight_decay = 0.5},
      Sgd{.lr = 0.05, .momentum = 0.9, .nesterov = true}, rmsprop};
  on_every_layout([&](const World& world, EngineOptions options) {
    options.clip = 1;
    for (const Optimizer& optimizer : optimizers) {
      expect_one_process_numbers(world, {.microbatches = {2, 3, 1}, .optimizer = optimizer},
                                 options);
    }
  });
}

/// It scales each tensor's step by a norm, or all of them by the norm of the whole gradient.
class Normalising : public torch::optim::SGD {
 public:
  Normalising(const Tensors& parameters, bool is_global)
      : SGD(parameters, torch::optim::SGDOptions(1).momentum(0.5)), is_global_(is_global) {}

  at::Tensor step(LossClosure closure) override {
    const Tensors& parameters = param_groups().front().params();
    if (is_global_) torch::nn::utils::clip_grad_norm_(parameters, 0.1);
    for (const at::Tensor& each : is_global_ ? Tensors() : parameters) {
      if (each.grad().defined()) each.grad().div_(each.grad().norm() + 1e-9);
    }
    return SGD::step(closure);
  }

 private:
  bool is_global_;
};

TEST(Numbers, AnOptimizerThatTakesNormsGetsWholeTensors) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    const auto with = [](const Optimizer& optimizer) {
      return Case{.microbatches = {2, 1}, .steps = 2, .optimizer = optimizer};
    };
    const auto own = [&](bool is_global) {
      return with(TorchOptimizer{.lr = 0.05, .make = [=](const Tensors& parameters, double) {
                                   return std::make_unique<Normalising>(parameters, is_global);
                                 }});
    };
    expect_one_process_numbers(world, own(false), options);
    expect_same(train(world, own(true), options),
                train_alone(with(Sgd{.lr = 0.05, .momentum = 0.5}), {.clip = 0.1}), 1e-5);
  });
}

TEST(Numbers, AWriteThroughDataReachesTheMasterWeights) {
  on_ranks(2, [](World& world) {
    for (const EngineOptions& options :
         {EngineOptions{.sharding = Sharding::zero1, .precision = Precision::bf16},
          EngineOptions{.sharding = Sharding::ddp, .offload = true}}) {
      const auto net = make(three_blocks);
      Engine engine(world, *net, Sgd{.lr = 0}, options);
      const at::Tensor exact = engine.get_parameter("a.up.weight");
      net->named_parameters()["a.up.weight"].data()[0].fill_(2);
      engine.backward(loss_of(net->forward(rows(2, 0).to(engine.dtype()))), 2);
      engine.step();
      net->named_parameters()["a.up.weight"].data()[-1].fill_(3);
      exact[0].fill_(2);
      exact[-1].fill_(3);
      EXPECT_TRUE(engine.get_parameter("a.up.weight").equal(exact));
    }
  });
}

TEST(Numbers, AWholeParameterMayBeUsedOutsideItsUnit) {
  on_ranks(2, [](World& world) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, Sgd{.lr = 0.25}, {.sharding = Sharding::zero2});
    const at::Tensor weight = net->named_parameters()["b.up.weight"];
    const at::Tensor before = weight.clone();
    engine.backward(weight.square().sum(), 1);
    engine.step();
    EXPECT_TRUE(engine.get_parameter("b.up.weight").equal(before / 2));
  });
}

TEST(Numbers, ATorchOptimizerKeepsTheRateThatItWasBuiltWith) {
  const TorchOptimizer built{.make = [](const Tensors& pieces, double /*decay*/) {
    return std::make_unique<torch::optim::SGD>(pieces, 0.07);
  }};
  // Most ranks have no piece of this group.
  const ParameterGroup bias{.matches = [](auto& each) { return each.name == "a.up.bias"; },
                            .lr_scale = 0.5};
  on_ranks(3, [&](World& world) {
    EXPECT_EQ(train(world, {.optimizer = built}, {}).steps.back().lr, 0.07);
    expect_one_process_numbers(
        world, {.optimizer = built},
        {.groups = {bias}, .schedule = WarmupDecay{.warmup = 2, .steps = 4}});
  });
}

TEST(Numbers, EachGroupsOptimizerHasItsOwnRateWhichTheProgramMayChange) {
  on_ranks(2, [](World& world) {
    std::vector<torch::optim::Optimizer*> made;
    const TorchOptimizer built{.make = [&](const Tensors& pieces, double /*decay*/) {
      auto sgd = std::make_unique<torch::optim::SGD>(pieces, made.empty() ? 0.25 : 1);
      made.push_back(sgd.get());
      return sgd;
    }};
    torch::nn::Linear net(1, 1);
    net->weight.detach().zero_();
    net->bias.detach().zero_();
    Engine engine(world, *net, built,
                  {.groups = {{.matches = [](auto& each) { return each.name == "bias"; }}}});
    const auto step = [&] {
      engine.backward(-net(torch::ones({1})).sum(), 1);
      engine.step();
      return std::pair(engine.get_parameter("weight").item<float>(),
                       engine.get_parameter("bias").item<float>());
    };
    EXPECT_EQ(step(), std::pair(0.25F, 1.F));
    made.front()->param_groups().front().options().set_lr(0.5);
    EXPECT_EQ(step(), std::pair(0.75F, 2.F));
    engine.set_lr(1);
    EXPECT_EQ(step(), std::pair(1.75F, 4.F));
  });
}

TEST(Numbers, APlainBackwardOnAMeanGivesTheMeanOfTheRanks) {
  on_every_layout([](const World& world, const EngineOptions& options) {
    const Case test{.microbatches = std::vector<std::int64_t>(world.size(), 3), .steps = 1};
    const auto net = make(test.build);
    Engine engine(world, *net, test.optimizer, options);
    (loss_of(net->forward(rows(3, 100 + world.rank()))) / 3).backward();
    const History expected = train_alone(test, options);
    EXPECT_NEAR(engine.step().grad_norm, expected.steps[0].grad_norm, 1e-5);
    for (const auto& [name, value] : expected.weights) {
      EXPECT_TRUE(engine.get_parameter(name).allclose(value, 0, 1e-6)) << name;
    }
  });
}

TEST(Numbers, MuonOrthogonalisesWholeMatrices) {
  expect_one_process_numbers_on_every_layout({.optimizer = Muon{.lr = 0.01}, .tolerance = 1e-4},
                                             {.clip = 0.5});
}

}  // namespace
}  // namespace stretto::testing
