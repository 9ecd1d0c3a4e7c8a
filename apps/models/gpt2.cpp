#include "apps/models/gpt2.hpp"

#include <cmath>
#include <memory>
#include <string>

#include <fmt/format.h>
#include <torch/types.h>

#include "apps/models/parts.hpp"

namespace stretto::detail::inline apps {
namespace {

using torch::nn::Module;

NormOptions norm_of(const Gpt2Config& config) {
  return {NormOptions::Kind::layer, config.width, config.norm_epsilon};
}

struct Attention : Module {
  Attention(const Gpt2Config& config, std::int64_t layer)
      : head_width(config.width / config.heads),
        in(register_module("c_attn", blank_linear(config.width, 3 * config.width,
                                                  {.split = Split::columns,
                                                   .parts = 3,
                                                   .head_width = head_width,
                                                   .transposed = true}))),
        out(register_module(
            "c_proj",
            blank_linear(config.width, config.width,
                         {.split = Split::rows, .head_width = head_width, .transposed = true}))),
        dropout(config.attention_dropout) {
    if (config.scale_by_head_width) scale /= std::sqrt(static_cast<double>(head_width));
    if (config.scale_by_layer) scale /= static_cast<double>(layer + 1);
  }

  at::Tensor forward(const at::Tensor& x) {
    const Tensors parts = in(x).unflatten(2, {3, -1, head_width}).unbind(2);
    return out(attend({parts[0], parts[1], parts[2]}, scale, is_training() ? dropout : 0, *in));
  }

  std::int64_t head_width;
  Linear in;
  Linear out;
  double dropout;
  double scale = 1;
};

struct Mlp : Module {
  explicit Mlp(const Gpt2Config& config)
      : in(register_module("c_fc", blank_linear(config.width, config.mlp_width,
                                                {.split = Split::columns, .transposed = true}))),
        out(register_module("c_proj", blank_linear(config.mlp_width, config.width,
                                                   {.split = Split::rows, .transposed = true}))),
        activation(config.activation) {}

  at::Tensor forward(const at::Tensor& x) { return out(activate(activation, in(x))); }

  Linear in;
  Linear out;
  Activation activation;
};

struct Embeddings : Block {
  explicit Embeddings(const Gpt2Config& config)
      : tokens(register_module("wte", blank_embedding(config.vocabulary, config.width))),
        positions(register_module("wpe", blank_embedding(config.positions, config.width))),
        dropout(config.embedding_dropout) {}

  Tensors forward(const Tensors& inputs) override {
    const at::Tensor& ids = inputs.at(0);
    const at::Tensor x = tokens(ids);
    // Positions are looked up like tokens, so that both give a rank the same part of a split
    // sequence.
    const at::Tensor places = positions(at::arange(ids.size(1), ids.options()));
    return {at::dropout(x + places, dropout, is_training())};
  }

  Embedding tokens;
  Embedding positions;
  double dropout;
};

struct Layer : Block {
  Layer(const Gpt2Config& config, std::int64_t index)
      : attention_norm(add_child<Norm>(*this, "ln_1", norm_of(config))),
        attention(add_child<Attention>(*this, "attn", config, index)),
        mlp_norm(add_child<Norm>(*this, "ln_2", norm_of(config))),
        mlp(add_child<Mlp>(*this, "mlp", config)),
        dropout(config.residual_dropout) {}

  Tensors forward(const Tensors& inputs) override {
    at::Tensor x = inputs.at(0);
    x = x + at::dropout(attention->forward(attention_norm->forward(x)), dropout, is_training());
    return {x + at::dropout(mlp->forward(mlp_norm->forward(x)), dropout, is_training())};
  }

  std::shared_ptr<Norm> attention_norm;
  std::shared_ptr<Attention> attention;
  std::shared_ptr<Norm> mlp_norm;
  std::shared_ptr<Mlp> mlp;
  double dropout;
};

}  // namespace

Blueprint blueprint_of(const Gpt2Config& config) {
  Blueprint model;
  model.blocks.push_back(
      {"transformer", [config] { return std::make_shared<Embeddings>(config); }});
  for (std::int64_t index = 0; index < config.layers; ++index) {
    model.blocks.push_back({fmt::format("transformer.h.{}", index),
                            [config, index] { return std::make_shared<Layer>(config, index); }});
  }
  const auto head = [config] {
    return std::make_shared<Head>("transformer", "ln_f", norm_of(config), config.vocabulary);
  };
  model.blocks.push_back({"", head});
  model.ties = outline_of(config).ties;
  model.initialise = [config](const std::string& name, const at::Tensor& value) {
    // Two projections a layer add to the residual stream, whose variance should not grow with
    // depth.
    const double writers =
        name.ends_with(".c_proj.weight") ? 2 * static_cast<double>(config.layers) : 1;
    initialise(name, value, config.initial_deviation / std::sqrt(writers));
  };
  return model;
}

}  // namespace stretto::detail::inline apps
