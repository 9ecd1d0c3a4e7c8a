#include "stretto/training/models/gpt2.hpp"

#include <gtest/gtest.h>
#include <torch/types.h>

#include "stretto/training/models/language_model.hpp"

namespace stretto::detail {
namespace {

constexpr Gpt2Config small{.vocabulary = 11,
                           .positions = 8,
                           .width = 12,
                           .layers = 2,
                           .heads = 3,
                           .mlp_width = 20,
                           .initial_deviation = 0.3,
                           .embedding_dropout = 0,
                           .attention_dropout = 0,
                           .residual_dropout = 0,
                           .tied = false};

/// The blocks in one process, with no engine.
struct Whole {
  explicit Whole(const Gpt2Config& config, at::ScalarType dtype = at::kFloat) {
    torch::manual_seed(3);
    const Blueprint blueprint = blueprint_of(config);
    for (const auto& [prefix, make] : blueprint.blocks) {
      blocks.push_back(make());
      for (const auto& item : blocks.back()->named_parameters()) {
        const std::string name = prefix.empty() ? item.key() : prefix + "." + item.key();
        blueprint.initialise(name, item.value());
        parameters.emplace_back(name, item.value());
      }
      blocks.back()->to(dtype);
    }
  }

  at::Tensor loss() const {
    const at::Tensor tokens = at::arange(14, at::kLong).remainder(11).view({2, 7});
    Tensors values = {tokens};
    for (const auto& block : blocks) values = block->forward(values);
    const Loss loss = next_token_loss(values, {tokens.flip(1)});
    return loss.sum / loss.count;
  }

  std::vector<std::shared_ptr<Block>> blocks;
  std::vector<std::pair<std::string, at::Tensor>> parameters;
};

TEST(Gpt2, HasTheParametersOfItsOutline) {
  const Whole model(small);
  const std::vector<ParameterInfo> outlined = outline_of(small).parameters;
  ASSERT_EQ(model.parameters.size(), outlined.size());
  for (std::size_t i = 0; i < outlined.size(); ++i) {
    EXPECT_EQ(model.parameters[i].first, outlined[i].name);
    EXPECT_EQ(model.parameters[i].second.sizes().vec(), outlined[i].shape);
  }
}

TEST(Gpt2, RunsInHalfPrecisionWithALossInFull) {
  const auto exact = Whole(small).loss().item<double>();
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    const Whole model(small, dtype);
    const at::Tensor loss = model.loss();
    EXPECT_EQ(loss.scalar_type(), at::kFloat);
    EXPECT_NEAR(loss.item<double>(), exact, 0.03);
    loss.backward();
    for (const auto& [name, value] : model.parameters) {
      EXPECT_EQ(value.scalar_type(), dtype) << name;
      EXPECT_TRUE(value.grad().isfinite().all().item<bool>()) << name;
    }
  }
}

TEST(Gpt2, AppliesEachDropoutRateInTrainingAlone) {
  const auto without = Whole(small).loss().item<double>();
  for (const auto rate : {&Gpt2Config::embedding_dropout, &Gpt2Config::attention_dropout,
                          &Gpt2Config::residual_dropout}) {
    Gpt2Config config = small;
    config.*rate = 0.5;
    const Whole model(config);
    EXPECT_GT(std::abs(model.loss().item<double>() - without), 1e-3);
    for (const auto& block : model.blocks) block->eval();
    EXPECT_EQ(model.loss().item<double>(), without);
  }
}

}  // namespace
}  // namespace stretto::detail
