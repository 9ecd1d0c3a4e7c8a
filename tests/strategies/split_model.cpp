#include "tests/strategies/split_model.hpp"

#include <numeric>

#include <ATen/CPUGeneratorImpl.h>

namespace stretto::testing {
namespace {

constexpr std::int64_t vocabulary = 11;
constexpr std::int64_t padding = 7;
constexpr std::int64_t hidden = 8;
constexpr int layers = 6;
constexpr Sgd sgd{.lr = 0.2, .weight_decay = 0.1};
constexpr double clip = 0.5;

struct Input : Block {
  Tensors forward(const Tensors& inputs) override { return {embed(inputs[0]), inputs[0], {}}; }
  Embedding embed = register_module("embed", Embedding(vocabulary, width, padding));
};

struct Gated : Block {
  explicit Gated(double dropout) : dropout(dropout) {}

  Tensors forward(const Tensors& inputs) override {
    const Tensors halves = fused(inputs[0] * gain).chunk(2, -1);
    at::Tensor inner = halves[0].tanh() *
                       (halves[1] + inputs[1].unsqueeze(-1).to(gain.dtype()) / 8) *
                       fused->shared(inner_gain);
    {
      const SplitRandom random(*fused);
      inner = torch::dropout(inner, dropout, is_training());
    }
    return {inputs[0] + torch::dropout(down(inner), dropout, is_training()), inputs[1], inputs[2]};
  }

  double dropout;
  at::Tensor gain = register_parameter("gain", torch::rand({width}));
  at::Tensor inner_gain = register_parameter("inner_gain", torch::rand({1}));
  Linear fused = register_module(
      "fused", Linear(width, 2 * hidden,
                      {.split = Split::columns, .parts = 2, .head_width = 2, .transposed = true}));
  Linear down =
      register_module("down", Linear(hidden, width, {.split = Split::rows, .head_width = 2}));
};

struct Output : Block {
  Tensors forward(const Tensors& inputs) override { return {head(inputs[0])}; }
  Linear head =
      register_module("head", Linear(width, vocabulary, {.split = Split::columns, .bias = false}));
};

using Weights = std::map<std::string, at::Tensor>;

at::Tensor plain_loss(const Weights& weights, const Microbatches& batch) {
  const at::Tensor& table = weights.at("in.embed.weight");
  at::Tensor sum = torch::zeros({});
  std::int64_t count = 0;
  for (std::int64_t index = 0; index < batch.count; ++index) {
    const auto [inputs, targets] = batch.load(index);
    at::Tensor x = torch::embedding(table, inputs[0], padding);
    for (int layer = 0; layer < layers; ++layer) {
      auto of = [&](const char* name) { return weights.at(fmt::format("{}.{}", layer, name)); };
      const Tensors halves =
          ((x * of("gain")).matmul(of("fused.weight")) + of("fused.bias")).chunk(2, -1);
      const at::Tensor inner =
          halves[0].tanh() * (halves[1] + inputs[0].unsqueeze(-1) / 8) * of("inner_gain");
      x = x + torch::linear(inner, of("down.weight"), of("down.bias"));
    }
    sum = sum + at::cross_entropy_loss(torch::linear(x, table).flatten(0, 1), targets[0].flatten(),
                                       {}, at::Reduction::Sum);
    count += (targets[0] >= 0).sum().item<std::int64_t>();
  }
  return sum / count;
}

Weights weights_of(Engine& engine) {
  Weights weights;
  for (const auto& [name, shape] : engine.parameters()) weights[name] = engine.get_parameter(name);
  return weights;
}

History train_plainly(const World& world, std::int64_t microbatches) {
  Engine alone(world.subset({world.rank()}), split_model(), sgd, {.seed = 3});
  History history{.weights = weights_of(alone)};
  Tensors parameters;
  for (auto& [name, weight] : history.weights) parameters.push_back(weight.requires_grad_());
  torch::optim::SGD optimizer(parameters,
                              torch::optim::SGDOptions(sgd.lr).weight_decay(sgd.weight_decay));
  for (int step = 1; step <= 2; ++step) {
    optimizer.zero_grad();
    const at::Tensor loss = plain_loss(history.weights, token_batch(microbatches));
    loss.backward();
    const double norm = torch::nn::utils::clip_grad_norm_(parameters, clip);
    EXPECT_GT(norm, clip);
    optimizer.step();
    history.steps.push_back(
        {.step = step, .loss = loss.item<double>(), .grad_norm = norm, .lr = sgd.lr});
  }
  history.steps.push_back({.loss = plain_loss(history.weights, token_batch(3, 20)).item<double>()});
  return history;
}

}  // namespace

Blueprint split_model(double dropout) {
  Blueprint model{.blocks = {{"in", [] { return std::make_shared<Input>(); }}},
                  .ties = {{"out.head.weight", "in.embed.weight"}}};
  for (int layer = 0; layer < layers; ++layer) {
    model.blocks.push_back(
        {std::to_string(layer), [=] { return std::make_shared<Gated>(dropout); }});
  }
  model.blocks.push_back({"out", [] { return std::make_shared<Output>(); }});
  return model;
}

Microbatches token_batch(std::int64_t count, std::int64_t first) {
  return {count, [=](std::int64_t index) {
            index += first;
            const auto generator = at::make_generator<at::CPUGeneratorImpl>(index + 1);
            const at::Tensor both = torch::randint(
                vocabulary, {2, 1 + (index % 3), 4 + (4 * (index % 2))}, generator, at::kLong);
            both[1].slice(1, index == 2 ? 0 : 3, index == 2 ? 4 : 5).fill_(-100);
            return Microbatch{{both[0]}, {both[1]}};
          }};
}

LossFunction token_loss(const Engine& engine) {
  return [ranks = engine.mesh().tensor](const Tensors& outputs, const Tensors& targets) {
    return Loss{split_cross_entropy(ranks, outputs[0], targets[0]),
                (targets[0] >= 0).sum().item<std::int64_t>()};
  };
}

History train_split(const World& world, EngineOptions options, const SplitCase& test) {
  options.seed = 3;
  options.clip = clip;
  Engine engine(world, split_model(test.dropout), sgd, options);
  History history;
  for (int step = 0; step < 2; ++step) {
    std::int64_t first = 0;
    for (const std::int64_t count : test.runs) {
      engine.run(token_batch(count, std::exchange(first, first + count)), token_loss(engine));
    }
    history.steps.push_back(engine.step());
  }
  history.steps.push_back({.loss = engine.evaluate(token_batch(3, 20), token_loss(engine))});
  history.weights = weights_of(engine);
  return history;
}

void expect_plain_numbers(const World& world, const EngineOptions& options, const SplitCase& test) {
  SCOPED_TRACE(
      fmt::format("{} ranks, mode {}, pipeline {}, schedule {}, tensor {}, sequence {}, runs {}",
                  world.size(), static_cast<int>(options.sharding), options.pipeline.ranks,
                  static_cast<int>(options.pipeline.schedule), options.tensor.ranks,
                  options.tensor.splits_sequence, test.runs));
  History found = train_split(world, options, test);
  for (StepResult& step : found.steps) step.count = 0;
  expect_same(found, train_plainly(world, std::reduce(test.runs.begin(), test.runs.end())),
              test.tolerance);
}

}  // namespace stretto::testing
