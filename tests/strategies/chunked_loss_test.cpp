// Linear::cross_entropy against the cross-entropy of whole logits.
#include "stretto/strategies/tensor_parallel/loss_chunks.hpp"
#include "tests/strategies/split_model.hpp"
#include "tests/support/operators.hpp"

namespace stretto::testing {
namespace {

// No ranks divide it, and even half of it has the shortest chunks.
constexpr std::int64_t classes = 40'001;
constexpr std::int64_t chunk = detail::tokens_per_chunk(classes / 2, /*on_gpu=*/false);

at::Tensor targets_for(std::int64_t tokens, std::int64_t key) {
  const at::Tensor targets = (torch::arange(tokens) * 7919 + key).remainder(classes);
  targets[0] = classes - 1;
  targets.slice(0, 1, tokens, 5).fill_(-100);
  return targets;
}

TEST(ChunkedLoss, HasTheValueAndTheGradientsOfWholeLogits) {
  torch::manual_seed(0);
  // The first keeps the logits' gradient, the second too in two chunks, and the third the weight's.
  for (const auto& [tokens, features] :
       {std::pair<std::int64_t, std::int64_t>(5, 8), {chunk + 1, chunk + 2}, {chunk + 30, 8}}) {
    for (const bool is_other_kind : {false, true}) {
      Linear head(features, classes, {.bias = is_other_kind, .transposed = is_other_kind});
      const at::Tensor x = rows(tokens, 1, features).requires_grad_();
      const at::Tensor targets = targets_for(tokens, 3);
      Tensors operands = head->parameters();
      operands.push_back(x);
      const at::Tensor expected = at::cross_entropy_loss(head(x), targets, {}, at::Reduction::Sum);
      const at::Tensor found = head->cross_entropy(x, targets);
      EXPECT_TRUE(found.allclose(expected, 1e-6));
      const Tensors wanted = torch::autograd::grad({0.3 * expected}, operands);
      const Tensors got = torch::autograd::grad({0.3 * found}, operands);
      for (std::size_t index = 0; index < operands.size(); ++index) {
        EXPECT_TRUE(got[index].allclose(wanted[index], 1e-4, 1e-6)) << tokens << " " << index;
      }
    }
  }
}

TEST(ChunkedLoss, TakesNoTokensAFrozenWeightAndRefusesWhatIsWrong) {
  Linear head(4, 9, {.bias = false});
  const at::Tensor none = head->cross_entropy(torch::zeros({0, 4}), torch::zeros({0}, at::kLong));
  none.backward();
  EXPECT_EQ(none.item<float>(), 0);
  EXPECT_TRUE(head->weight.grad().equal(torch::zeros({9, 4})));

  head->weight.set_requires_grad(false);
  const at::Tensor x = rows(3, 1, 4).requires_grad_();
  const at::Tensor targets = torch::tensor({1, -100, 8});
  const at::Tensor expected = at::cross_entropy_loss(head(x), targets, {}, at::Reduction::Sum);
  EXPECT_TRUE(torch::autograd::grad({head->cross_entropy(x, targets)}, {x})[0].allclose(
      torch::autograd::grad({expected}, {x})[0]));

  EXPECT_THAT([&] { head->cross_entropy(x, targets + 1); },
              ThrowsMessage<c10::Error>(HasSubstr("outside the vocabulary")));
  EXPECT_THAT([&] { head->cross_entropy(x, targets.slice(0, 1)); },
              ThrowsMessage<UsageError>(HasSubstr("a target for each row")));
  EXPECT_THAT(
      [&] { torch::autograd::grad({head->cross_entropy(x, targets)}, {x}, {}, true, true); },
      ThrowsMessage<UsageError>(HasSubstr("no second derivative")));
}

struct Lookup : Block {
  Tensors forward(const Tensors& inputs) override { return {table(inputs[0])}; }
  Embedding table = register_module("table", Embedding(classes, 4));
};

struct WholeHead : Block {
  Tensors forward(const Tensors& inputs) override { return {head(inputs[0])}; }
  Linear head = register_module("head", Linear(4, classes, {.split = Split::columns}));
};

struct ChunkedHead : WholeHead {
  Tensors forward_with_targets(const Tensors& inputs, const Tensors& targets) override {
    return {head->cross_entropy(inputs[0], targets[0])};
  }
};

template <class Head>
History train_head(const World& world, const EngineOptions& options) {
  const Blueprint model{.blocks = {{"in", [] { return std::make_shared<Lookup>(); }},
                                   {"out", [] { return std::make_shared<Head>(); }}}};
  Engine engine(world, model, Sgd{.lr = 0.5}, options);
  const Microbatches batch{2, [](std::int64_t index) {
                             const std::int64_t tokens = index == 0 ? chunk + 30 : 2;
                             return Microbatch{{targets_for(tokens, 1).abs()},
                                               {targets_for(tokens, index)}};
                           }};
  const auto loss = [&](const Tensors& outputs, const Tensors& targets) {
    const bool is_whole = outputs[0].dim() > 0;
    return Loss{
        is_whole ? split_cross_entropy(engine.mesh().tensor, outputs[0], targets[0]) : outputs[0],
        targets[0].numel()};
  };
  engine.run(batch, loss);
  History history{.steps = {engine.step()}};
  history.steps.push_back({.loss = engine.evaluate(batch, loss)});
  for (const auto& [name, shape] : engine.parameters())
    history.weights[name] = engine.get_parameter(name);
  return history;
}

TEST(ChunkedLoss, TrainsAsWholeLogitsDoOnEveryLayoutAndNeverMakesThem) {
  on_ranks(2, [](World& world) {
    const History expected = train_head<WholeHead>(world.subset({world.rank()}), {});
    std::int64_t largest = 0;
    const auto measure = [&](std::string_view /*name*/, auto arguments) {
      for (const c10::IValue& value : arguments) {
        if (value.isTensor()) largest = std::max(largest, value.toTensor().numel());
      }
    };
    for (const EngineOptions& options : {EngineOptions{},
                                         {.sharding = Sharding::ddp, .recompute = true},
                                         {.pipeline = {2, PipelineSchedule::zero_bubble}},
                                         {.tensor = {2}},
                                         {.tensor = {2, true}, .recompute = true}}) {
      watch_operators(
          measure, [&] { expect_same(train_head<ChunkedHead>(world, options), expected, 1e-5); });
    }
    EXPECT_EQ(largest, chunk * classes);
    expect_same(train_head<ChunkedHead>(world, {.precision = Precision::bf16}), expected, 0.02);
    expect_same(train_head<ChunkedHead>(world, {.tensor = {2}, .precision = Precision::fp16}),
                expected, 0.002);
  });
}

}  // namespace
}  // namespace stretto::testing
