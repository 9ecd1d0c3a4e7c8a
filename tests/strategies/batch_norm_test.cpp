#include "stretto/strategies/sync_batch_norm.hpp"
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

using torch::nn::BatchNormOptions;

/// Registers a norm of either kind, so that one function builds a model and its reference.
using AddNorm = std::function<Piece::Forward(Piece&, const std::string&, const BatchNormOptions&)>;
using BuildWith = std::function<Piece::Forward(Piece&, const AddNorm&)>;

template <class Norm>
Piece::Forward add_norm(Piece& net, const std::string& name, const BatchNormOptions& options) {
  return [norm = net.register_module(name, Norm(options))](const at::Tensor& x) {
    const bool flattens = std::is_same_v<Norm, torch::nn::BatchNorm1d> && x.dim() > 3;
    return norm->forward(flattens ? x.flatten(2) : x).view_as(x);
  };
}

Piece::Forward norms_everywhere(Piece& net, const AddNorm& norm) {
  auto stem = net.linear("stem");
  auto outside = norm(net, "outside", width);
  auto block = net.unit("block", [&](Piece& self) -> Piece::Forward {
    auto up = self.linear("up");
    auto images = norm(self, "images", BatchNormOptions(3).momentum(std::nullopt).eps(1e-2));
    auto bare = norm(self, "bare", BatchNormOptions(width).affine(false).momentum(0.5));
    return [=](const at::Tensor& x) {
      return x + bare(torch::tanh(images(up(x).unflatten(1, {3, 2, 2})).flatten(1)));
    };
  });
  auto between = norm(net, "between", BatchNormOptions(width).track_running_stats(false));
  auto last = net.block("last");
  return [=](const at::Tensor& x) { return last(between(block(outside(stem(x))))); };
}

/// Only rank 0's rows pass through "rare", whose bucket is the first to be reduced.
Piece::Forward branch_before_a_norm(Piece& net, const AddNorm& norm) {
  auto head = net.linear("head");
  auto normalise = norm(net, "norm", width);
  auto rare = net.linear("rare");
  return [=](const at::Tensor& x) {
    const at::Tensor is_chosen = x.narrow(1, 0, 1) > 0;
    return head(normalise(is_chosen.any().item<bool>() ? at::where(is_chosen, rare(x), x) : x));
  };
}

constexpr std::int64_t idle = -1;
/// The rows that each rank has in one pass.
using Round = std::array<std::int64_t, 4>;

/// The rounds of each step. Rank 0 does no more than the others, so it misses some.
std::vector<std::vector<Round>> steps_on(int ranks) {
  if (ranks == 1) return {{{6}, {5}}, {{7}}};
  return {{{6, 1, 0, 3}}, {{0, 5, 2, idle}, {idle, 7, idle, idle}}, {{idle, 6, 1, 2}}};
}

at::Tensor rows_of(Rank rank, std::int64_t count, std::uint64_t round) {
  const at::Tensor x = rows(std::max<std::int64_t>(count, 0), (round * 4) + rank);
  x.select(1, 0).abs_().mul_(rank == 0 ? 1 : -1);
  return x;
}

void expect_near(const at::Tensor& actual, const at::Tensor& expected, double tolerance,
                 const std::string& what) {
  ASSERT_EQ(actual.sizes(), expected.sizes()) << what;
  if (expected.numel() == 0) return;
  EXPECT_LE((actual.to(at::kDouble) - expected).abs().max().item<double>(),
            tolerance * std::max(1.0, expected.abs().max().item<double>()))
      << what;
}

void expect_one_process(const World& world, const BuildWith& build, const EngineOptions& options,
                        double tolerance) {
  const auto net = make([&](Piece& self) { return build(self, add_norm<SyncBatchNorm>); });
  const auto plain =
      make([&](Piece& self) { return build(self, add_norm<torch::nn::BatchNorm1d>); });
  Engine engine(world, *net, Sgd{.lr = 0.2}, options);
  torch::optim::SGD optimizer(plain->parameters(), 0.2);

  std::uint64_t key = 0;
  for (const std::vector<Round>& rounds : steps_on(world.size())) {
    std::int64_t count = 0;
    for (const Round& round : rounds) {
      Tensors parts;
      for (Rank rank = 0; rank < world.size(); ++rank) {
        parts.push_back(rows_of(rank, round[rank], key));
        count += parts.back().size(0);
      }
      ++key;
      const at::Tensor expected = plain->forward(at::cat(parts));
      loss_of(expected).backward();

      const std::int64_t own = round[world.rank()];
      if (own == idle) continue;
      std::int64_t first_row = 0;
      for (Rank rank = 0; rank < world.rank(); ++rank) first_row += parts[rank].size(0);
      const at::Tensor outputs = net->forward(parts[world.rank()].to(engine.dtype()));
      EXPECT_EQ(outputs.scalar_type(), engine.dtype());
      expect_near(outputs, expected.narrow(0, first_row, own), tolerance, "outputs");
      const bool is_last = &round == &rounds.back() || rounds.back()[world.rank()] == idle;
      is_last ? engine.backward(loss_of(outputs), own) : engine.accumulate(loss_of(outputs), own);
    }
    for (const at::Tensor& parameter : plain->parameters()) {
      if (parameter.grad().defined()) parameter.mutable_grad() /= count;
    }
    const double norm = torch::nn::utils::clip_grad_norm_(plain->parameters(), INFINITY);
    EXPECT_NEAR(engine.step().grad_norm, norm, tolerance * norm);
    optimizer.step();
    optimizer.zero_grad();
  }
  for (const auto& tensors : {plain->named_parameters(), plain->named_buffers()}) {
    for (const auto& tensor : tensors) {
      expect_near(engine.get_parameter(tensor.key()), *tensor, tolerance, tensor.key());
    }
  }
}

TEST(SyncBatchNorm, MatchesOneProcessWithUnequalEmptyAndMissingBatches) {
  on_every_layout([](const World& world, EngineOptions options) {
    expect_one_process(world, norms_everywhere, options, 1e-5);
    options.recompute = true;
    expect_one_process(world, norms_everywhere, options, 1e-5);
  });
}

TEST(SyncBatchNorm, MatchesOneProcessInBf16) {
  on_every_layout([](const World& world, EngineOptions options) {
    options.precision = Precision::bf16;
    options.recompute = world.size() % 2 == 0;
    expect_one_process(world, norms_everywhere, options, 5e-2);
  });
}

TEST(SyncBatchNorm, KeepsItsPlaceAmongBucketsWhenRanksTakeDifferentBranches) {
  on_every_layout([](const World& world, EngineOptions options) {
    options.bucket_bytes = 1;
    expect_one_process(world, branch_before_a_norm, options, 1e-5);
  });
}

TEST(SyncBatchNorm, AsAUnitFarFromZeroItGivesTheSameFirstAndSecondDerivatives) {
  on_ranks(2, [](World& world) {
    Unit<SyncBatchNormImpl> norm(3);
    const Engine engine(world, *norm, Sgd{}, {.sharding = Sharding::ddp});
    auto derivatives = [](auto& module, const at::Tensor& x, const at::Tensor& weights) {
      const at::Tensor y = module->forward(x.requires_grad_());
      const at::Tensor first = torch::autograd::grad({(y * weights).sum()}, {x}, {}, true, true)[0];
      return std::array{y, first, torch::autograd::grad({first.square().sum()}, {x})[0]};
    };
    const at::Tensor x = rows(4, 0).view({4, 3, 4}) + 1000;
    const at::Tensor weights = rows(4, 1).view_as(x);
    auto own = [&](const at::Tensor& all) { return all.chunk(2, 2)[world.rank()]; };
    torch::nn::BatchNorm1d plain(3);
    plain->to(at::kDouble);
    const auto expected = derivatives(plain, x.to(at::kDouble), weights);
    const auto actual = derivatives(norm, own(x).clone(), own(weights));
    for (const int order : {0, 1, 2}) {
      expect_near(actual[order], own(expected[order]), 1e-5, std::to_string(order));
    }
  });
}

TEST(SyncBatchNorm, IsPlainWithoutAnEngineInACloneAndInEvaluation) {
  on_ranks(2, [](World& world) {
    torch::nn::Sequential net(SyncBatchNorm{width});
    torch::nn::BatchNorm1d plain(width);
    EXPECT_TRUE(net->forward(rows(5, 0)).equal(plain(rows(5, 0))));
    const Engine engine(world, *net, Sgd{});
    if (world.rank() == 1) return;
    const auto clone = std::dynamic_pointer_cast<torch::nn::SequentialImpl>(net->clone());
    net->eval();
    plain->eval();
    EXPECT_TRUE(net->forward(rows(5, 1)).equal(plain(rows(5, 1))));
    plain->train();
    EXPECT_TRUE(clone->forward(rows(5, 2)).equal(plain(rows(5, 2))));
  });
}

TEST(SyncBatchNorm, RefusesBadInputAndLearnsNothingFromTooFewValues) {
  on_ranks(2, [](World& world) {
    SyncBatchNorm norm(width);
    Engine engine(world, *norm, Sgd{});
    EXPECT_THAT([&] { norm(rows(2, 0, 5)); },
                ThrowsMessage<UsageError>(HasSubstr("[N, 12, ...], not Float[2, 5]")));
    EXPECT_EQ(norm(rows(0, 0)).size(0), 0);
    if (world.rank() == 1) {
      EXPECT_THAT([&] { norm(rows(1, 0)); }, ThrowsMessage<UsageError>(HasSubstr("needs two")));
    }
    engine.finish();
    EXPECT_TRUE(norm->running_mean.equal(torch::zeros({width})));
    EXPECT_TRUE(norm->running_var.equal(torch::ones({width})));
  });
}

TEST(SyncBatchNorm, RanksThatCallDifferentNormsOfEqualSizeAreNamed) {
  const auto output = AllOf(HasSubstr("rank 0 called \"0\""), HasSubstr("rank 1 called \"1\""));
  fails_on_ranks(2, output, [](World& world) {
    torch::nn::ModuleList norms(SyncBatchNorm{width}, SyncBatchNorm{width});
    const Engine engine(world, *norms, Sgd{});
    norms->at<SyncBatchNormImpl>(world.rank()).forward(rows(3, 0));
  });
}

TEST(PlainBatchNorm, AllRanksTakeTheBuffersOfTheFirstThatWorkedAndSoEvaluateAndSaveAlike) {
  const Build build = [](Piece& net) {
    return net.unit(
        "unit", [](Piece& self) { return add_norm<torch::nn::BatchNorm1d>(self, "norm", width); });
  };
  on_every_layout([&](const World& world, const EngineOptions& options) {
    const auto net = make(build);
    const auto expected = make(build);
    Engine engine(world, *net, Sgd{.lr = 0}, options);
    for (const Rank first : {0, world.size() - 1, world.size() / 2}) {
      const std::uint64_t key = 10 * (expected->buffers().back().item<std::int64_t>());
      if (world.rank() >= first)
        engine.backward(loss_of(net->forward(rows(4, key + world.rank()))), 4);
      engine.step();
      expected->forward(rows(4, key + first));
    }
    const auto saved = make(build);
    engine.copy_to(*saved);
    for (const auto& buffer : expected->named_buffers()) {
      EXPECT_TRUE(saved->named_buffers()[buffer.key()].equal(*buffer)) << buffer.key();
    }
    const at::NoGradGuard no_grad;
    net->eval();
    expected->eval();
    EXPECT_TRUE(net->forward(rows(3, 99)).equal(expected->forward(rows(3, 99))));
  });
}

}  // namespace
}  // namespace stretto::testing
