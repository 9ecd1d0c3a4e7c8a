#include "apps/models/llama.hpp"

#include <cmath>
#include <memory>
#include <string>
#include <utility>

#include <fmt/format.h>
#include <torch/types.h>

#include "apps/models/parts.hpp"
#include "apps/models/rotary.hpp"

namespace stretto::detail::inline apps {
namespace llama {
namespace {

using torch::nn::Module;

NormOptions norm_of(const LlamaConfig& config) {
  return {NormOptions::Kind::root_mean_square, config.width, config.norm_epsilon};
}

/// A projection onto `heads` heads if it is split by columns, and back from them if it is split by
/// rows.
Linear head_projection(const LlamaConfig& config, std::int64_t heads, Split split) {
  const std::int64_t features = heads * config.head_width;
  const LinearOptions options{
      .split = split,
      .bias = split == Split::columns ? config.attention_bias : config.attention_output_bias,
      .head_width = config.head_width};
  return split == Split::columns ? blank_linear(config.width, features, options)
                                 : blank_linear(features, config.width, options);
}

// Consecutive query heads share a key-value head, so when both are split evenly, each rank has the
// keys and values that its queries need.
struct Attention : Module {
  Attention(const LlamaConfig& config, std::shared_ptr<Rotary> rotary, std::int64_t window)
      : queries(register_module("q_proj", head_projection(config, config.heads, Split::columns))),
        keys(register_module("k_proj",
                             head_projection(config, config.key_value_heads, Split::columns))),
        values(register_module("v_proj",
                               head_projection(config, config.key_value_heads, Split::columns))),
        out(register_module("o_proj", head_projection(config, config.heads, Split::rows))),
        rotary(std::move(rotary)),
        head_width(config.head_width),
        window(window),
        dropout(config.attention_dropout) {
    if (!config.norms_heads) return;
    NormOptions options = norm_of(config);
    options.width = head_width;
    for (const char* name : {"q_norm", "k_norm"})
      norms.push_back(add_child<Norm>(*this, name, options));
  }

  at::Tensor forward(const at::Tensor& x) {
    Tensors parts = queries->forward_with({keys.get(), values.get()}, x);
    for (at::Tensor& part : parts) part = part.unflatten(2, {-1, head_width});
    for (std::size_t part = 0; part < norms.size(); ++part) {
      parts[part] = norms[part]->forward(parts[part], *queries);
    }
    return out(attend({rotary->rotate(parts[0]), rotary->rotate(parts[1]), parts[2]},
                      1 / std::sqrt(static_cast<double>(head_width)), is_training() ? dropout : 0,
                      *queries, window));
  }

  Linear queries;
  Linear keys;
  Linear values;
  Linear out;
  std::shared_ptr<Rotary> rotary;
  std::vector<std::shared_ptr<Norm>> norms;
  std::int64_t head_width;
  std::int64_t window;
  double dropout;
};

struct Mlp : Module {
  explicit Mlp(const LlamaConfig& config)
      : gate(register_module("gate_proj",
                             blank_linear(config.width, config.mlp_width,
                                          {.split = Split::columns, .bias = config.mlp_bias}))),
        up(register_module("up_proj",
                           blank_linear(config.width, config.mlp_width,
                                        {.split = Split::columns, .bias = config.mlp_bias}))),
        down(register_module("down_proj",
                             blank_linear(config.mlp_width, config.width,
                                          {.split = Split::rows, .bias = config.mlp_bias}))),
        activation(config.activation) {}

  at::Tensor forward(const at::Tensor& x) {
    const Tensors parts = gate->forward_with({up.get()}, x);
    return down(gated(activation, parts[0], parts[1]));
  }

  Linear gate;
  Linear up;
  Linear down;
  Activation activation;
};

struct Embeddings : Block {
  explicit Embeddings(const LlamaConfig& config)
      : tokens(register_module("embed_tokens",
                               blank_embedding(config.vocabulary, config.width, config.padding))) {}

  Tensors forward(const Tensors& inputs) override { return {tokens(inputs.at(0))}; }

  Embedding tokens;
};

struct Layer : Block {
  Layer(const LlamaConfig& config, const std::shared_ptr<Rotary>& rotary, std::int64_t window)
      : attention(add_child<Attention>(*this, "self_attn", config, rotary, window)),
        mlp(add_child<Mlp>(*this, "mlp", config)),
        attention_norm(add_child<Norm>(*this, "input_layernorm", norm_of(config))),
        mlp_norm(add_child<Norm>(*this, "post_attention_layernorm", norm_of(config))) {}

  Tensors forward(const Tensors& inputs) override {
    const at::Tensor x = inputs.at(0) + attention->forward(attention_norm->forward(inputs.at(0)));
    return {x + mlp->forward(mlp_norm->forward(x))};
  }

  std::shared_ptr<Attention> attention;
  std::shared_ptr<Mlp> mlp;
  std::shared_ptr<Norm> attention_norm;
  std::shared_ptr<Norm> mlp_norm;
};

}  // namespace
}  // namespace llama

Blueprint blueprint_of(const LlamaConfig& config) {
  const auto rotary = std::make_shared<Rotary>(config.rotary, config.head_width);
  Blueprint model;
  model.blocks.push_back(
      {"model", [config] { return std::make_shared<llama::Embeddings>(config); }});
  for (std::int64_t index = 0; index < config.layers; ++index) {
    model.blocks.push_back({fmt::format("model.layers.{}", index), [config, rotary, index] {
                              return std::make_shared<llama::Layer>(config, rotary,
                                                                    config.windows.at(index));
                            }});
  }
  const auto head = [config] {
    return std::make_shared<Head>("model", "norm", llama::norm_of(config), config.vocabulary);
  };
  model.blocks.push_back({"", head});
  model.ties = outline_of(config).ties;
  model.initialise = [config](const std::string& name, const at::Tensor& value) {
    initialise(name, value, config.initial_deviation);
    if (config.padding && name == "model.embed_tokens.weight") {
      value.detach()[*config.padding].zero_();
    }
  };
  return model;
}

}  // namespace stretto::detail::inline apps
