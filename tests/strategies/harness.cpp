#include "tests/strategies/harness.hpp"

#include <numeric>
#include <random>

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include "stretto/strategies/engine/engine_access.hpp"

namespace stretto::testing {
namespace {

at::Tensor microbatch(const Case& test, int step, int index) {
  return test.prepare(rows(test.microbatches[index], step * 100 + index), step, index);
}

/// Muon by its definition, on the singular values, for one matrix. Its options only hold the rate.
class PlainMuon final : public torch::optim::SGD {
 public:
  PlainMuon(const at::Tensor& matrix, double momentum, double decay)
      : SGD({matrix}, 0), mean_(at::zeros_like(matrix)), momentum_(momentum), decay_(decay) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const at::NoGradGuard no_grad;
    const at::Tensor& matrix = param_groups()[0].params()[0];
    const double lr = param_groups()[0].options().get_lr();
    mean_ = momentum_ * mean_ + matrix.grad();
    auto [left, values, right] =
        at::linalg_svd((matrix.grad() + momentum_ * mean_).to(at::kDouble), false);
    values = values / values.norm();
    for (int step = 0; step < 5; ++step) {
      values = 3.4445 * values - 4.7750 * values.pow(3) + 2.0315 * values.pow(5);
    }
    const double scale = 0.2 * std::sqrt(std::max(matrix.size(0), matrix.size(1)));
    return matrix.sub_(lr * (decay_ * matrix + scale * (left * values).mm(right)));
  }

 private:
  at::Tensor mean_;
  double momentum_;
  double decay_;
};

std::unique_ptr<torch::optim::Optimizer> libtorch_twin(const Optimizer& optimizer,
                                                       const Tensors& parameters,
                                                       std::optional<double> decay) {
  using namespace torch::optim;
  if (const auto* own = std::get_if<TorchOptimizer>(&optimizer)) {
    return own->make(parameters, decay.value_or(own->weight_decay));
  }
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) {
    return std::make_unique<SGD>(parameters, SGDOptions(sgd->lr)
                                                 .momentum(sgd->momentum)
                                                 .nesterov(sgd->nesterov)
                                                 .weight_decay(decay.value_or(sgd->weight_decay)));
  }
  auto adam_options = [&](auto options, const auto& own) {
    return options.betas({own.beta1, own.beta2})
        .eps(own.eps)
        .weight_decay(decay.value_or(own.weight_decay));
  };
  if (const auto* muon = std::get_if<Muon>(&optimizer)) {
    if (parameters[0].dim() == 2) {
      return std::make_unique<PlainMuon>(parameters[0], muon->momentum,
                                         decay.value_or(muon->weight_decay));
    }
    return std::make_unique<torch::optim::AdamW>(parameters, adam_options(AdamWOptions(), *muon));
  }
  if (const auto* adam = std::get_if<stretto::Adam>(&optimizer)) {
    return std::make_unique<torch::optim::Adam>(parameters, adam_options(AdamOptions(), *adam));
  }
  return std::make_unique<torch::optim::AdamW>(
      parameters, adam_options(AdamWOptions(), std::get<stretto::AdamW>(optimizer)));
}

}  // namespace

Piece::Forward Piece::linear(const std::string& name, std::int64_t in, std::int64_t out) {
  return [layer = register_module(name, torch::nn::Linear(in, out))](const at::Tensor& x) {
    return layer->forward(x);
  };
}

Piece::Forward Piece::unit(const std::string& name, const Build& build) {
  return [unit = register_module(name, Unit<Piece>(build))](const at::Tensor& x) {
    return unit->forward(x);
  };
}

Piece::Forward Piece::block(const std::string& name, std::int64_t features) {
  return unit(name, [=](Piece& self) {
    auto up = self.linear("up", features, 2 * features);
    auto down = self.linear("down", 2 * features, features);
    return [=](const at::Tensor& x) { return x + down(torch::tanh(up(x))); };
  });
}

Piece::Forward in_turn(std::vector<Piece::Forward> parts) {
  return [parts = std::move(parts)](at::Tensor x) {
    for (const auto& part : parts) x = part(x);
    return x;
  };
}

Piece::Forward three_blocks(Piece& net) {
  return in_turn(
      {net.linear("stem"), net.block("a"), net.block("b"), net.block("c"), net.linear("head")});
}

Piece::Forward wide_blocks(Piece& net) {
  constexpr std::int64_t features = 128;
  std::vector parts{net.linear("stem", width, features)};
  for (int index = 0; index < 8; ++index)
    parts.push_back(net.block(std::to_string(index), features));
  parts.push_back(net.linear("head", features, width));
  return in_turn(parts);
}

double bytes_of_a_step(const World& world, const EngineOptions& options, int microbatches) {
  std::vector<double> sent;
  const auto count = [&](Engine& engine) {
    engine.finish();
    sent.push_back(sent_bytes(world));
  };
  train(world,
        {.build = wide_blocks,
         .microbatches = std::vector<std::int64_t>(std::int64_t{microbatches} * world.size(), 1),
         .optimizer = Sgd{.lr = 1e-3},
         .after_step = count},
        options);
  return sent[2] - sent[1];
}

std::shared_ptr<Piece> make(const Build& build) {
  torch::manual_seed(1);
  return std::make_shared<Piece>(build);
}

at::Tensor rows(std::int64_t count, std::uint64_t key, std::int64_t features) {
  return torch::randn({count, features}, at::make_generator<at::CPUGeneratorImpl>(key + 1));
}

at::Tensor loss_of(const at::Tensor& outputs) {
  return (outputs.to(at::kFloat) - 0.5).square().sum() / width;
}

History train_alone(const Case& test, const EngineOptions& options) {
  const auto net = make(test.build);
  Tensors distinct;
  // One optimizer a parameter is the plainest way to give each its own settings.
  std::vector<std::pair<std::unique_ptr<torch::optim::Optimizer>, double>> optimizers;
  for (const auto& named : net->named_parameters()) {
    if (std::ranges::any_of(distinct, [&](auto& known) { return known.is_same(*named); })) continue;
    distinct.push_back(*named);
    const auto found = std::ranges::find_if(options.groups, [&](const ParameterGroup& group) {
      return group.matches({named.key(), named->sizes().vec()});
    });
    const ParameterGroup group = found == options.groups.end() ? ParameterGroup{} : *found;
    optimizers.emplace_back(libtorch_twin(test.optimizer, {*named}, group.weight_decay),
                            group.lr_scale);
  }

  History history;
  const double built_lr = optimizers.front().first->param_groups()[0].options().get_lr();
  const auto count = std::reduce(test.microbatches.begin(), test.microbatches.end());
  for (int step = 1; step <= test.steps; ++step) {
    at::Tensor loss = torch::zeros({});
    for (int index = 0; index < std::ssize(test.microbatches); ++index) {
      loss = loss + loss_of(net->forward(microbatch(test, step, index))) / count;
    }
    net->zero_grad();
    loss.backward();
    const double norm =
        torch::nn::utils::clip_grad_norm_(distinct, options.clip > 0 ? options.clip : INFINITY);
    const auto given = [](auto& settings) { return std::optional<double>(settings.lr); };
    double lr = std::visit(given, test.optimizer).value_or(built_lr);
    if (options.schedule) lr = options.schedule(step, lr);
    for (const auto& [optimizer, scale] : optimizers) {
      optimizer->param_groups()[0].options().set_lr(lr * scale);
      optimizer->step();
    }
    history.steps.push_back(
        {.step = step, .loss = loss.item<double>(), .count = count, .grad_norm = norm, .lr = lr});
  }
  for (const auto& named : net->named_parameters()) history.weights[named.key()] = named->detach();
  return history;
}

History train(const World& world, const Case& test, const EngineOptions& options) {
  const auto net = make(test.build);
  Engine engine(world, *net, test.optimizer, options);
  History history;
  const int count = static_cast<int>(test.microbatches.size());
  for (int step = 1; step <= test.steps; ++step) {
    for (int index = world.rank(); index < count; index += world.size()) {
      const at::Tensor loss =
          loss_of(net->forward(microbatch(test, step, index).to(world.device(), engine.dtype())));
      const bool defers = test.accumulates && index + world.size() < count;
      defers ? engine.accumulate(loss, test.microbatches[index])
             : engine.backward(loss, test.microbatches[index]);
    }
    history.steps.push_back(engine.step());
    if (test.after_step) test.after_step(engine);
  }
  for (const auto& named : net->named_parameters()) {
    history.weights[named.key()] = engine.get_parameter(named.key());
  }
  return history;
}

void expect_same(const History& actual, const History& expected, double tolerance) {
  ASSERT_EQ(actual.steps.size(), expected.steps.size());
  for (std::size_t index = 0; index < actual.steps.size(); ++index) {
    const StepResult& want = expected.steps[index];
    const StepResult& got = actual.steps[index];
    EXPECT_EQ(std::tie(got.step, got.count, got.lr, got.skipped),
              std::tie(want.step, want.count, want.lr, want.skipped));
    EXPECT_NEAR(got.loss, want.loss, tolerance * want.loss) << "step " << want.step;
    EXPECT_NEAR(got.grad_norm, want.grad_norm, tolerance * want.grad_norm) << "step " << want.step;
  }
  ASSERT_EQ(actual.weights.size(), expected.weights.size());
  for (const auto& [name, want] : expected.weights) {
    const at::Tensor& got = actual.weights.at(name);
    ASSERT_EQ(got.sizes(), want.sizes()) << name;
    if (want.numel() > 0) EXPECT_LE((got - want).abs().max().item<double>(), tolerance) << name;
  }
}

void expect_one_process_numbers(const World& world, const Case& test,
                                const EngineOptions& options) {
  expect_same(train(world, test, options), train_alone(test, options), test.tolerance);
}

double sent_bytes(const World& world) {
  detail::RankContext& rank_context = *detail::WorldAccess::rank_context(world);
  return static_cast<double>(rank_context.wait(
      rank_context.submit([](detail::Collectives& calls) { return calls.sent_bytes(); })));
}

std::function<void(Engine&)> shuffling_residencies(std::uint64_t seed) {
  return [random = std::mt19937_64(seed)](Engine& engine) mutable {
    detail::ShardedModel& model = detail::EngineAccess::model(engine);
    detail::Residencies choices;
    for (std::size_t unit = 0; unit < model.table().units.size(); ++unit) {
      const std::uint64_t bits = random();
      choices.push_back(
          {(bits & 1) != 0 && model.weights().is_sharded(unit), (bits & 2) != 0, (bits & 4) != 0});
    }
    model.auto_sharding()->apply(choices);
  };
}

void on_every_layout(const std::function<void(const World&, EngineOptions)>& body) {
  on_ranks(4, [&](World& world) {
    constexpr std::array<std::pair<int, int>, 5> layouts{{{4, 2}, {4, 0}, {3, 0}, {2, 0}, {1, 0}}};
    for (const auto& [size, shard_group] : layouts) {
      if (world.rank() >= size) return;
      std::vector<Rank> ranks(size);
      std::iota(ranks.begin(), ranks.end(), 0);
      for (const Sharding sharding : all_modes) {
        SCOPED_TRACE(fmt::format("{} ranks, mode {}, shard group {}", size,
                                 static_cast<int>(sharding), shard_group));
        body(world.subset(ranks), {.sharding = sharding, .shard_group = shard_group});
      }
    }
  });
}

void expect_one_process_numbers_on_every_layout(const Case& test, const EngineOptions& options) {
  on_every_layout([&](const World& world, const EngineOptions& layout) {
    EngineOptions merged = options;
    merged.sharding = layout.sharding;
    merged.shard_group = layout.shard_group;
    expect_one_process_numbers(world, test, merged);
  });
}

}  // namespace stretto::testing
