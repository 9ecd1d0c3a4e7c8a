// What needs no second implementation. tests/cli compares the numbers with transformers'.
#include <gtest/gtest.h>
#include <torch/types.h>

#include "apps/models/gpt2.hpp"
#include "apps/models/language_model.hpp"
#include "apps/models/llama.hpp"
#include "tests/support/ranks.hpp"

namespace stretto::detail {
namespace {

constexpr Gpt2Config gpt2{.vocabulary = 11,
                          .positions = 8,
                          .width = 12,
                          .layers = 2,
                          .heads = 2,
                          .mlp_width = 20,
                          .initial_deviation = 0.3,
                          .embedding_dropout = 0,
                          .attention_dropout = 0,
                          .residual_dropout = 0,
                          .tied = false};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const LlamaConfig llama{.vocabulary = 11,
                        .width = 12,
                        .layers = 2,
                        .heads = 4,
                        .key_value_heads = 2,
                        .head_width = 6,
                        .mlp_width = 20,
                        .initial_deviation = 0.3,
                        .padding = 4,
                        .windows = {0, 3},
                        .attention_bias = true,
                        .attention_output_bias = true,
                        .norms_heads = true,
                        .mlp_bias = true};

/// The blocks in one process, with no engine.
struct Whole {
  explicit Whole(const Blueprint& blueprint, at::ScalarType dtype = at::kFloat) {
    torch::manual_seed(3);
    for (const BlockFactory& factory : blueprint.blocks) {
      blocks.push_back(factory.make());
      for (const auto& item : blocks.back()->named_parameters()) {
        const std::string name = factory.name + (factory.name.empty() ? "" : ".") + item.key();
        blueprint.initialise(name, item.value());
        parameters.emplace(name, item.value());
      }
      blocks.back()->to(dtype);
    }
  }

  Tensors logits() const {
    Tensors values = {tokens};
    for (const auto& block : blocks) values = block->forward(values);
    return values;
  }

  at::Tensor mean_loss(const at::Tensor& targets) const {
    Tensors values = {tokens};
    for (const auto& block : blocks) values = block->forward_with_targets(values, {targets});
    const Loss loss = next_token_loss(values, {targets});
    return loss.sum / loss.count;
  }

  at::Tensor tokens = at::arange(14, at::kLong).remainder(11).view({2, 7});
  std::vector<std::shared_ptr<Block>> blocks;
  std::map<std::string, at::Tensor> parameters;
};

template <class Config>
void expect_outlined(const World& world, const Config& config) {
  Engine engine(world, blueprint_of(config), Sgd{},
                {.sharding = Sharding::ddp, .tensor = {.ranks = 2}});
  const std::vector<ParameterInfo> whole = engine.parameters();
  const auto own = engine.module().named_parameters();
  std::size_t index = 0;
  for (const BlockOutline& block : outline_of(config).blocks) {
    for (const ParameterOutline& outlined : block.parameters) {
      EXPECT_EQ(whole.at(index).name, outlined.name);
      EXPECT_EQ(whole.at(index).shape, outlined.shape);
      EXPECT_EQ(own[index].value().numel() < outlined.elements(), outlined.is_split)
          << outlined.name;
      ++index;
    }
  }
  EXPECT_EQ(index, whole.size());
}

TEST(Architectures, HaveAndSplitTheParametersOfTheirOutlines) {
  testing::on_ranks(2, [](World& world) {
    expect_outlined(world, gpt2);
    expect_outlined(world, llama);
  });
}

TEST(Architectures, RunInHalfPrecisionWithALossInFull) {
  testing::on_ranks(1, [](World& /*world*/) {
    const auto loss_of = [](const Whole& model) { return model.mean_loss(model.tokens.flip(1)); };
    for (const Blueprint& blueprint : {blueprint_of(gpt2), blueprint_of(llama)}) {
      const auto exact = loss_of(Whole(blueprint)).item<double>();
      for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
        const Whole model(blueprint, dtype);
        const at::Tensor loss = loss_of(model);
        EXPECT_EQ(loss.scalar_type(), at::kFloat);
        EXPECT_NEAR(loss.item<double>(), exact, 0.03);
        loss.backward();
        for (const auto& [name, value] : model.parameters) {
          EXPECT_EQ(value.scalar_type(), dtype) << name;
          EXPECT_TRUE(value.grad().isfinite().all().item<bool>()) << name;
        }
      }
    }
  });
}

template <class Config>
void expect_dropout(Config config, double Config::* rate) {
  const at::Tensor without = Whole(blueprint_of(config)).logits().front();
  config.*rate = 0.5;
  const Whole model(blueprint_of(config));
  EXPECT_FALSE(model.logits().front().allclose(without, 0, 1e-2));
  for (const auto& block : model.blocks) block->eval();
  EXPECT_TRUE(model.logits().front().equal(without));
}

TEST(Architectures, ApplyEachDropoutRateInTrainingAlone) {
  expect_dropout(gpt2, &Gpt2Config::embedding_dropout);
  expect_dropout(gpt2, &Gpt2Config::attention_dropout);
  expect_dropout(gpt2, &Gpt2Config::residual_dropout);
  expect_dropout(llama, &LlamaConfig::attention_dropout);
}

TEST(Llama, StartsWithZerosForThePaddingTokenAlone) {
  const at::Tensor table = Whole(blueprint_of(llama)).parameters.at("model.embed_tokens.weight");
  EXPECT_TRUE((table == 0).all(1).equal(at::arange(llama.vocabulary) == 4));
}

}  // namespace
}  // namespace stretto::detail
