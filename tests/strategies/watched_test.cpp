// A C++ program may use its weights and gradients as it would in one process.
#include "tests/strategies/habits.hpp"

namespace stretto::testing {
namespace {

void expect_on_every_layout(const Habits& habits) {
  on_every_layout([&](const World& world, const EngineOptions& options) {
    expect_plain_habits(world, habits, options);
  });
}

at::Tensor named(Piece& net, const std::string& name) { return net.named_parameters()[name]; }

TEST(WatchedTensors, GradientsAreClippedMaskedAndReplaced) {
  expect_on_every_layout({.before_step = clip_and_mask});
}

TEST(WatchedTensors, WeightsAreClampedAndWrittenThroughViews) {
  expect_on_every_layout({.after_step = clamp_and_shrink});
}

TEST(WatchedTensors, OneRankReadsWhileTheOthersGoOn) {
  const auto reading = [](Piece& net, Notes& notes) {
    if (!notes.is_first) return;
    for (const at::Tensor& each : net.parameters()) {
      notes.values.push_back((each.grad().defined() ? each.grad() : each.detach()).clone());
    }
  };
  expect_on_every_layout({.before_step = reading, .after_step = reading});
}

TEST(WatchedTensors, GradientsAreClearedInEveryWay) {
  for (const int way : {0, 1, 2}) {
    const auto clearing = [way](Piece& net, Notes& /*notes*/) {
      if (way < 2) return net.zero_grad(/*set_to_none=*/way == 0);
      named(net, "b.up.weight").mutable_grad().reset();
    };
    on_ranks(2, [&](World& world) {
      for (const Sharding sharding : all_modes) {
        // Only dropping all of them also drops the count of their rows.
        const Habits habits =
            way == 0 ? Habits{.after_dry_run = clearing} : Habits{.before_step = clearing};
        expect_plain_habits(world, habits, {.sharding = sharding});
      }
    });
  }
}

TEST(WatchedTensors, AWeightIsUsedOutsideItsUnitAndInAGradientPenalty) {
  expect_on_every_layout({.loss = [](Piece& net, const at::Tensor& x) {
    const at::Tensor inputs = x.clone().requires_grad_();
    const at::Tensor loss = loss_of(net.forward(inputs));
    const at::Tensor slope = torch::autograd::grad({loss}, {inputs}, {}, true, true).front();
    return loss + slope.square().sum() + 0.1 * named(net, "b.up.weight").norm() * x.size(0);
  }});
}

TEST(WatchedTensors, AUnitWritesToItsOwnWeight) {
  const Build build = [](Piece& net) {
    const Build shrinking = [](Piece& unit) -> Piece::Forward {
      return [layer = unit.linear("layer"), weight = named(unit, "layer.weight")](auto x) {
        weight.data().clamp_(-0.2, 0.2);
        return layer(x);
      };
    };
    return in_turn({net.unit("a", shrinking), net.block("b")});
  };
  expect_on_every_layout({.build = build});
}

TEST(WatchedTensors, AUnitThatIsCalledTwiceInsideAnotherKeepsBothWrites) {
  const Build shrinking = [](Piece& unit) -> Piece::Forward {
    return [layer = unit.linear("layer"), weight = named(unit, "layer.weight")](auto x) {
      weight.data().mul_(0.5);
      return layer(x);
    };
  };
  const Build outer = [&](Piece& unit) {
    const Piece::Forward inner = unit.unit("inner", shrinking);
    return in_turn({inner, unit.block("b"), unit.block("c"), inner});
  };
  const Build build = [&](Piece& net) { return net.unit("outer", outer); };
  on_ranks(2, [&](World& world) {
    const auto plain = make(build);
    const auto net = make(build);
    Engine engine(world, *net, Sgd{});
    const at::NoGradGuard no_grad;
    EXPECT_TRUE(net->forward(rows(2, 0)).allclose(plain->forward(rows(2, 0))));
    const std::string name = "outer.inner.layer.weight";
    EXPECT_TRUE(engine.get_parameter(name).equal(named(*plain, name)));
  });
}

TEST(WatchedTensors, SetDataTakesAViewOfTheParameterButNotOneThatItHasReplaced) {
  on_ranks(2, [](World& world) {
    for (const Sharding sharding : all_modes) {
      const auto net = make([](Piece& own) -> Piece::Forward { return own.linear("square"); });
      Engine engine(world, *net, Sgd{}, {.sharding = sharding});
      const at::Tensor weight = named(*net, "square.weight");
      const at::Tensor before = engine.get_parameter("square.weight");
      const at::Tensor kept = weight.data();
      weight.set_data(kept.t());
      EXPECT_TRUE(engine.get_parameter("square.weight").equal(before.t()));
      const auto is_refused = ThrowsMessage<UsageError>(HasSubstr("before set_data"));
      EXPECT_THAT([&] { kept.sum(); }, is_refused);
      EXPECT_THAT([&] { weight.set_data(kept); }, is_refused);
      weight.set_data(before);
      EXPECT_TRUE(engine.get_parameter("square.weight").equal(before));
    }
  });
}

TEST(WatchedTensors, TorchLoadAndSetDataReachTheEngine) {
  const auto loading = [](Piece& net, Notes& notes) {
    if (notes.step == 1) {
      std::stringstream file;
      torch::save(make(three_blocks), file);
      torch::serialize::InputArchive archive;
      archive.load_from(file);
      net.load(archive);
    }
    if (notes.step == 2) named(net, "c.up.bias").set_data(torch::full({2 * width}, 0.5));
  };
  expect_on_every_layout({.after_step = loading});
}

TEST(WatchedTensors, AWriteKeepsThePrecisionOfTheMastersThatItLeavesAlone) {
  on_ranks(2, [](World& world) {
    for (const Sharding sharding : all_modes) {
      const auto net = make(three_blocks);
      Engine engine(world, *net, Sgd{}, {.sharding = sharding, .precision = Precision::bf16});
      const at::Tensor expected = engine.get_parameter("b.up.weight");
      named(*net, "b.up.weight").data()[3].fill_(2);
      expected[3].fill_(2);
      EXPECT_TRUE(engine.get_parameter("b.up.weight").equal(expected));
    }
  });
}

TEST(WatchedTensors, LoadingGivesTheMastersAllTheirBits) {
  on_ranks(2, [](World& world) {
    for (const Sharding sharding : all_modes) {
      const auto plain = make(three_blocks);
      for (const at::Tensor& each : plain->parameters()) each.data().mul_(1.001);
      const auto net = make(three_blocks);
      Engine engine(world, *net, Sgd{}, {.sharding = sharding, .precision = Precision::bf16});
      std::stringstream file;
      torch::save(plain, file);
      torch::serialize::InputArchive archive;
      archive.load_from(file);
      net->load(archive);
      for (const auto& each : plain->named_parameters()) {
        EXPECT_TRUE(engine.get_parameter(each.key()).equal(*each)) << each.key();
      }
    }
  });
}

TEST(WatchedTensors, RanksThatWriteDifferentValuesAreNamed) {
  const auto report = AllOf(HasSubstr("rank 0 wrote to \"b.up.bias\""), HasSubstr("rank 1 wrote"));
  fails_on_ranks(2, report, [](World& world) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, Sgd{}, {.sharding = Sharding::ddp});
    named(*net, "b.up.bias").data().fill_(world.rank());
    engine.finish();
  });
}

TEST(WatchedTensors, AGradientThatOutlastsItsStepIsNotTheNextOnes) {
  on_ranks(2, [](World& world) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, Sgd{});
    engine.backward(loss_of(net->forward(rows(2, 0))), 2);
    const at::Tensor kept = named(*net, "head.bias").grad();
    engine.step();
    EXPECT_FALSE(named(*net, "head.bias").grad().defined());
    engine.backward(loss_of(net->forward(rows(2, 1))), 2);
    EXPECT_THAT([&] { kept.sum(); }, ThrowsMessage<c10::Error>(HasSubstr("has been cleared")));
    engine.step();
  });
}

TEST(WatchedTensors, AGradientThatIsClearedOrReplacedAloneIsNotTheNextOne) {
  on_ranks(2, [](World& world) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, Sgd{});
    engine.backward(loss_of(net->forward(rows(2, 0))), 2);
    const Tensors kept{named(*net, "head.bias").grad(), named(*net, "b.up.bias").grad()};
    named(*net, "head.bias").mutable_grad().reset();
    named(*net, "b.up.bias").mutable_grad() = 2 * kept[1];
    engine.backward(loss_of(net->forward(rows(2, 1))), 2);
    for (const at::Tensor& each : kept) {
      EXPECT_THAT([&] { each.sum(); }, ThrowsMessage<c10::Error>(HasSubstr("has been cleared")));
    }
    engine.step();
  });
}

TEST(WatchedTensors, ClippingGivesAnUnusedParameterNoGradient) {
  const Build build = [](Piece& net) {
    net.linear("unused");
    return three_blocks(net);
  };
  on_ranks(2, [&](World& world) {
    expect_plain_habits(world, {.build = build, .before_step = clip_and_mask}, {});
  });
}

}  // namespace
}  // namespace stretto::testing
