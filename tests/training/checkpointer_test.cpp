// Saving and loading on real ranks.
#include "stretto/training/checkpointer.hpp"

#include <fstream>
#include <numeric>

#include "stretto/tensors/gather_values.hpp"
#include "tests/strategies/split_model.hpp"
#include "tests/training/scratch.hpp"

namespace stretto::testing {
namespace {

namespace fs = std::filesystem;

/// Gives the ranks one new folder.
void in_folder(int ranks, const std::function<void(World&, const fs::path&)>& body) {
  on_ranks(ranks, [&](World& world) {
    const detail::Scratch scratch;
    body(world, detail::gather_values(world, scratch.path().native()).front());
    world.barrier();
  });
}

void on_first(const World& world, int count, const std::function<void(const World&)>& body) {
  std::vector<Rank> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  if (world.rank() < count) body(world.subset(ranks));
  world.barrier();
}

/// Goes on from the folder to step `last`, and saves. The history has that step alone.
History train_to(const World& world, EngineOptions options, const fs::path& folder, int last,
                 const Optimizer& optimizer = AdamW{.lr = 0.01}, double dropout = 0.2) {
  options.seed = 1;
  Engine engine(world, split_model(dropout), optimizer, options);
  Checkpointer checkpointer(engine, {.folder = folder});
  History history;
  for (std::int64_t step = checkpointer.restore(); step < last; ++step) {
    engine.run(token_batch(4, step), token_loss(engine));
    history.steps = {engine.step()};
    EXPECT_TRUE(checkpointer.step());
  }
  checkpointer.save();
  for (const auto& [name, shape] : engine.parameters())
    history.weights[name] = engine.get_parameter(name);
  return history;
}

TEST(Checkpointer, OnTheSameLayoutItGoesOnWithTheSameBits) {
  in_folder(4, [](World& world, const fs::path& folder) {
    int run = 0;
    for (const EngineOptions& options : {EngineOptions{},
                                         {.sharding = Sharding::ddp},
                                         {.shard_group = 2, .precision = Precision::fp16},
                                         {.sharding = Sharding::zero1, .pipeline = {2}},
                                         {.tensor = {2}, .precision = Precision::bf16}}) {
      auto fresh = [&] { return folder / std::to_string(++run); };
      const History unbroken = train_to(world, options, fresh(), 4);
      const fs::path broken = fresh();
      train_to(world, options, broken, 2);
      expect_same(train_to(world, options, broken, 4), unbroken, 0);
    }
  });
}

TEST(Checkpointer, EachLayoutLoadsWhatAnotherSaved) {
  in_folder(6, [](World& world, const fs::path& folder) {
    const std::vector<std::pair<int, EngineOptions>> layouts{
        {4, {}},
        {6, {}},
        {4, {.tensor = {4}}},
        {6, {.sharding = Sharding::zero2, .tensor = {2}}},
        {6, {.pipeline = {3}, .tensor = {2}}},
        {3, {.sharding = Sharding::ddp}},
        {4, {.pipeline = {2, PipelineSchedule::interleaved}}},
        {1, {}}};
    const Sgd sgd{.lr = 0.05, .momentum = 0.9};
    History relayed;
    int step = 0;
    for (const auto& [ranks, options] : layouts) {
      ++step;
      on_first(world, ranks, [&](const World& some) {
        relayed = train_to(some, options, folder / "relay", step, sgd, 0);
      });
    }
    on_first(world, 1, [&](const World& one) {
      expect_same(relayed, train_to(one, {}, folder / "alone", step, sgd, 0), 1e-5);
    });
  });
}

TEST(Checkpointer, EachRankGetsItsOwnValueBackAndANewRankThatOfRankZero) {
  in_folder(3, [](World& world, const fs::path& folder) {
    const auto go_on = [&](const World& ranks, std::int64_t own) {
      Engine engine(ranks, split_model(), Sgd{});
      Checkpointer checkpointer(engine, {.folder = folder});
      checkpointer.add("own", own);
      checkpointer.restore();
      EXPECT_TRUE(checkpointer.step());
      checkpointer.save();
      return own;
    };
    on_first(world, 2, [&](const World& two) { go_on(two, 10 + two.rank()); });
    EXPECT_EQ(go_on(world, 0), world.rank() == 1 ? 11 : 10);
  });
}

TEST(Checkpointer, ARateFromSetLrIsRestored) {
  in_folder(2, [](World& world, const fs::path& folder) {
    for (const double expected : {0.5, 0.25}) {
      Engine engine(world, split_model(), Sgd{.lr = 0.5});
      Checkpointer checkpointer(engine, {.folder = folder});
      checkpointer.restore();
      engine.run(token_batch(2), token_loss(engine));
      EXPECT_EQ(engine.step().lr, expected);
      engine.set_lr(0.25);
      EXPECT_TRUE(checkpointer.step());
      checkpointer.save();
    }
  });
}

struct OwnSgd : torch::optim::SGD {
  using SGD::SGD;
};

template <class Kind, class Options>
TorchOptimizer supplied(Options options) {
  return {.lr = 0.01,
          .make = [=](auto pieces, double) { return std::make_unique<Kind>(pieces, options); }};
}

TEST(Checkpointer, SavesTheStateOfLibTorchsOptimizers) {
  in_folder(2, [](World& world, const fs::path& folder) {
    namespace optim = torch::optim;
    int run = 0;
    for (const TorchOptimizer& optimizer :
         {supplied<optim::Adam>(optim::AdamOptions().amsgrad(true)),
          supplied<optim::AdamW>(optim::AdamWOptions()),
          supplied<optim::RMSprop>(optim::RMSpropOptions().momentum(0.5).centered(true)),
          supplied<optim::Adagrad>(optim::AdagradOptions().lr_decay(0.5)),
          supplied<OwnSgd>(optim::SGDOptions(1)),
          supplied<optim::SGD>(optim::SGDOptions(1).momentum(0.5))}) {
      const fs::path broken = folder / std::to_string(++run);
      train_to(world, {}, broken, 2, optimizer);
      expect_same(train_to(world, {}, broken, 3, optimizer),
                  train_to(world, {}, broken / "unbroken", 3, optimizer), 0);
    }
    EXPECT_THAT(
        [&] {
          train_to(world, {}, folder, 1,
                   supplied<optim::SGD>(optim::SGDOptions(1).momentum(0.5).dampening(0.1)));
        },
        ThrowsMessage<UsageError>(HasSubstr("cannot be saved")));
  });
}

TEST(Checkpointer, LoadingIntoMixedPrecisionSetsTheMasters) {
  in_folder(2, [](World& world, const fs::path& folder) {
    const History saved = train_to(world, {}, folder, 1);
    const History idle = train_to(world, {.precision = Precision::bf16}, folder, 2, AdamW{.lr = 0});
    for (const auto& [name, weight] : saved.weights)
      EXPECT_TRUE(idle.weights.at(name).equal(weight)) << name;
  });
}

Build with_sizes(std::vector<std::int64_t> sizes) {
  return [=](Piece& net) {
    for (std::size_t index = 0; index < sizes.size(); ++index)
      net.register_parameter("p" + std::to_string(index), torch::randn({sizes[index]}));
    return net.block("block");
  };
}

TEST(Checkpointer, StateThatIsMissingExtraOrOfAnotherShapeIsNamed) {
  in_folder(3, [](World& world, const fs::path& folder) {
    auto restore = [&](std::vector<std::int64_t> sizes, const Optimizer& optimizer) {
      const auto net = make(with_sizes(std::move(sizes)));
      Engine engine(world, *net, optimizer);
      Checkpointer checkpointer(engine, {.folder = folder});
      checkpointer.restore();
      checkpointer.save();
    };
    const Sgd sgd{.momentum = 0.5};
    restore({0, 1, 2, 4}, sgd);
    restore({0, 1, 2, 4}, sgd);
    auto names = [](const char* words) { return ThrowsMessage<UsageError>(HasSubstr(words)); };
    EXPECT_THAT([&] { restore({0, 1, 2, 4}, AdamW{}); }, names("it has no \"engine/exp_avg/p1\""));
    EXPECT_THAT([&] { restore({0, 1, 2, 4}, Sgd{}); },
                names("\"engine/momentum_buffer/block.down.bias\", and this program has no place"));
    EXPECT_THAT([&] { restore({0, 1, 3, 4}, sgd); },
                names("\"engine/model/p2\" as F32[2], and this program as F32[3]"));
  });
}

struct OwnState {
  explicit OwnState(const World& world, const fs::path& folder, Checkpointer::Regroup regroup = {})
      : engine(world, *net, Sgd{}),
        second(world, *other, Sgd{}),
        checkpointer(engine, {.folder = folder}) {
    checkpointer.add("second", second);
    checkpointer.add("count", count);
    checkpointer.add("best", best);
    checkpointer.add("note", note);
    checkpointer.add("table", table);
    checkpointer.add_per_rank("own", own, std::move(regroup));
  }

  std::shared_ptr<Piece> net = make([](Piece& self) {
    self.register_buffer("seen", torch::zeros({2, 3}, at::kLong).t());
    return self.linear("layer");
  });
  std::shared_ptr<Piece> other = make(three_blocks);
  std::int64_t count = 0;
  double best = 0;
  std::string note;
  at::Tensor table;
  at::Tensor own;
  Engine engine;
  Engine second;
  Checkpointer checkpointer;
};

TEST(Checkpointer, CarriesBuffersGeneratorsOtherEnginesAndTheProgramsOwnState) {
  in_folder(3, [](World& world, const fs::path& folder) {
    const at::Tensor seen = torch::arange(6).view({3, 2});
    at::Tensor next_draw;
    {
      OwnState first(world, folder);
      EXPECT_EQ(first.checkpointer.restore(), 0);
      std::tie(first.count, first.best, first.note) =
          std::tuple(-(1LL << 60), 0.1, std::string("a\0\xff", 3));
      first.table = torch::eye(3, at::kBool);
      first.own = torch::full({world.rank()}, 2.5);
      first.engine.set_parameter("seen", seen);
      first.second.set_parameter("head.bias", torch::ones({width}));
      torch::manual_seed(50 + world.rank());
      EXPECT_TRUE(first.checkpointer.step());
      first.checkpointer.save();
      next_draw = torch::rand({3});
    }
    {
      OwnState again(world, folder);
      EXPECT_EQ(again.checkpointer.restore(), 1);
      EXPECT_EQ(std::tie(again.count, again.best, again.note),
                std::tuple(-(1LL << 60), 0.1, std::string("a\0\xff", 3)));
      EXPECT_TRUE(again.table.equal(torch::eye(3, at::kBool)));
      EXPECT_TRUE(again.own.equal(torch::full({world.rank()}, 2.5)));
      EXPECT_TRUE(again.net->buffers().front().equal(seen));
      EXPECT_TRUE(again.second.get_parameter("head.bias").equal(torch::ones({width})));
      EXPECT_TRUE(torch::rand({3}).equal(next_draw));
    }
    on_first(world, 2, [&](const World& two) {
      EXPECT_THAT([&] { OwnState(two, folder).checkpointer.restore(); },
                  ThrowsMessage<UsageError>(HasSubstr("a function to regroup")));
      OwnState fewer(two, folder, [](const Tensors& saved) { return torch::cat(saved); });
      fewer.checkpointer.restore();
      EXPECT_TRUE(fewer.own.equal(torch::full({3}, 2.5)));
    });
  });
}

std::int64_t figure_in(const char* file, const std::string& key) {
  std::ifstream lines(file);
  std::int64_t figure = -1;
  for (std::string word; lines >> word && word != key;) {
  }
  lines >> figure;
  return figure;
}

TEST(Checkpointer, ARankReadsOnlyItsRangesAndCopiesNoShard) {
  in_folder(6, [](World& world, const fs::path& folder) {
    constexpr std::int64_t elements = 24 << 20;
    const Build large = [](Piece& net) {
      return net.unit("unit", [](Piece& unit) {
        unit.register_parameter("weight", torch::ones({elements}));
        return [](const at::Tensor& x) { return x; };
      });
    };
    auto restore_and_save = [&](const World& some) {
      const auto net = make(large);
      Engine engine(some, *net, Sgd{.momentum = 0.5});
      Checkpointer checkpointer(engine, {.folder = folder});
      std::ofstream("/proc/self/clear_refs") << "5";  // The peak is counted from here.
      const std::int64_t held_kib = figure_in("/proc/self/status", "VmHWM:");
      const std::int64_t read_before = figure_in("/proc/self/io", "rchar:");
      const std::int64_t step = checkpointer.restore();
      const std::int64_t read = figure_in("/proc/self/io", "rchar:") - read_before;
      EXPECT_TRUE(checkpointer.step());
      checkpointer.save();
      const std::int64_t shard = elements * 2 * 4 / some.size();
      EXPECT_LT((figure_in("/proc/self/status", "VmHWM:") - held_kib) * 1024, shard / 2);
      if (step > 0) EXPECT_LT(std::abs(read - shard), shard / 8);
    };
    on_first(world, 4, restore_and_save);
    restore_and_save(world);
  });
}

TEST(Checkpointer, TheNextUpdateWaitsUntilABackgroundSaveHasReadTheWeights) {
  in_folder(2, [](World& world, const fs::path& folder) {
    auto train = [&](int last) {
      const auto net = make(with_sizes({1 << 22}));
      Engine engine(world, *net, Sgd{.lr = 1});
      Checkpointer checkpointer(engine, {.folder = folder, .every_steps = 2});
      const std::int64_t first = checkpointer.restore();
      if (first == 0) engine.set_parameter("p0", torch::zeros({1 << 22}));
      for (std::int64_t step = first; step < last; ++step) {
        engine.backward(net->parameters().front().sum(), 1);
        engine.step();
        EXPECT_TRUE(checkpointer.step());
      }
      return engine.get_parameter("p0");
    };
    train(3);
    EXPECT_TRUE((train(0) == -2).all().item<bool>());
  });
}

TEST(Checkpointer, MisuseSaysWhatToChange) {
  in_folder(1, [](World& world, const fs::path& folder) {
    const auto net = make(three_blocks);
    Engine engine(world, *net, Sgd{});
    auto says = [](const char* words) { return ThrowsMessage<UsageError>(HasSubstr(words)); };
    EXPECT_THAT([&] { Checkpointer(engine, {.every_steps = 5}); }, says("needs a folder"));
    EXPECT_THAT([&] { Checkpointer(engine, {.folder = folder, .keep = 0}); },
                says("keeps 1 or more"));
    Checkpointer checkpointer(engine, {.folder = folder});
    at::Tensor unset;
    checkpointer.add("unset", unset);
    EXPECT_THAT([&] { Checkpointer(engine, {}); }, says("has a Checkpointer already"));
    EXPECT_THAT([&] { checkpointer.add("unset", unset); }, says("not taken"));
    EXPECT_THAT([&] { return checkpointer.step(); }, says("call Checkpointer::restore()"));
    checkpointer.restore();
    EXPECT_THAT([&] { checkpointer.add("late", unset); }, says("call it before"));
    EXPECT_THAT([&] { checkpointer.save(); }, says("cannot save \"unset\""));
  });
}

}  // namespace
}  // namespace stretto::testing
