#include "stretto/training/models/gpt2.hpp"

#include <cmath>
#include <memory>
#include <string>

#include <fmt/format.h>
#include <torch/types.h>
#include <torch/utils.h>

namespace stretto::detail {
namespace {

using torch::nn::Module;

// Parameters are left unfilled here: the blueprint initialises or loads each one once.

struct Table : Module {
  Table(std::int64_t rows, std::int64_t width)
      : weight(register_parameter("weight", torch::empty({rows, width}))) {}

  at::Tensor weight;
};

/// Its weight is [inputs, outputs]: the transpose of torch::nn::Linear's.
struct Projection : Module {
  Projection(std::int64_t inputs, std::int64_t outputs)
      : weight(register_parameter("weight", torch::empty({inputs, outputs}))),
        bias(register_parameter("bias", torch::empty({outputs}))) {}

  at::Tensor forward(const at::Tensor& x) const {
    return at::addmm(bias, x.flatten(0, 1), weight).view({x.size(0), x.size(1), -1});
  }

  at::Tensor weight;
  at::Tensor bias;
};

struct Norm : Module {
  explicit Norm(const Gpt2Config& config)
      : weight(register_parameter("weight", torch::empty({config.width}))),
        bias(register_parameter("bias", torch::empty({config.width}))),
        epsilon(config.norm_epsilon) {}

  at::Tensor forward(const at::Tensor& x) const {
    return at::layer_norm(x, {x.size(-1)}, weight, bias, epsilon);
  }

  at::Tensor weight;
  at::Tensor bias;
  double epsilon;
};

template <class Child, class... Arguments>
std::shared_ptr<Child> add(Module& parent, const std::string& name, const Arguments&... arguments) {
  return parent.register_module(name, std::make_shared<Child>(arguments...));
}

struct Attention : Module {
  Attention(const Gpt2Config& config, std::int64_t layer)
      : in(add<Projection>(*this, "c_attn", config.width, 3 * config.width)),
        out(add<Projection>(*this, "c_proj", config.width, config.width)),
        head_width(config.width / config.heads),
        dropout(config.attention_dropout) {
    if (config.scale_by_head_width) scale /= std::sqrt(static_cast<double>(head_width));
    if (config.scale_by_layer) scale /= static_cast<double>(layer + 1);
  }

  at::Tensor forward(const at::Tensor& x) const {
    const Tensors parts = in->forward(x).view({x.size(0), x.size(1), 3, -1, head_width}).unbind(2);
    const at::Tensor mixed = at::scaled_dot_product_attention(
        parts[0].transpose(1, 2), parts[1].transpose(1, 2), parts[2].transpose(1, 2),
        /*attn_mask=*/{}, is_training() ? dropout : 0, /*is_causal=*/true, scale);
    return out->forward(mixed.transpose(1, 2).flatten(2));
  }

  std::shared_ptr<Projection> in;
  std::shared_ptr<Projection> out;
  std::int64_t head_width;
  double dropout;
  double scale = 1;
};

at::Tensor activate(Activation activation, const at::Tensor& x) {
  switch (activation) {
    case Activation::gelu:
      return at::gelu(x);
    case Activation::gelu_tanh:
      return at::gelu(x, "tanh");
    case Activation::quick_gelu:
      return x * at::sigmoid(1.702 * x);
    case Activation::relu:
      return at::relu(x);
    case Activation::silu:
      break;
  }
  return at::silu(x);
}

struct Mlp : Module {
  explicit Mlp(const Gpt2Config& config)
      : in(add<Projection>(*this, "c_fc", config.width, config.mlp_width)),
        out(add<Projection>(*this, "c_proj", config.mlp_width, config.width)),
        activation(config.activation) {}

  at::Tensor forward(const at::Tensor& x) const {
    return out->forward(activate(activation, in->forward(x)));
  }

  std::shared_ptr<Projection> in;
  std::shared_ptr<Projection> out;
  Activation activation;
};

struct Embeddings : Block {
  explicit Embeddings(const Gpt2Config& config)
      : tokens(add<Table>(*this, "wte", config.vocabulary, config.width)),
        positions(add<Table>(*this, "wpe", config.positions, config.width)),
        dropout(config.embedding_dropout) {}

  Tensors forward(const Tensors& inputs) override {
    const at::Tensor& ids = inputs.at(0);
    const at::Tensor x =
        at::embedding(tokens->weight, ids) + positions->weight.narrow(0, 0, ids.size(1));
    return {at::dropout(x, dropout, is_training())};
  }

  std::shared_ptr<Table> tokens;
  std::shared_ptr<Table> positions;
  double dropout;
};

struct Layer : Block {
  Layer(const Gpt2Config& config, std::int64_t index)
      : attention_norm(add<Norm>(*this, "ln_1", config)),
        attention(add<Attention>(*this, "attn", config, index)),
        mlp_norm(add<Norm>(*this, "ln_2", config)),
        mlp(add<Mlp>(*this, "mlp", config)),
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

struct Head : Block {
  explicit Head(const Gpt2Config& config)
      : norm(add<Norm>(*add<Module>(*this, "transformer"), "ln_f", config)),
        tokens(add<Table>(*this, "lm_head", config.vocabulary, config.width)) {}

  Tensors forward(const Tensors& inputs) override {
    return {at::linear(norm->forward(inputs.at(0)), tokens->weight)};
  }

  std::shared_ptr<Norm> norm;
  std::shared_ptr<Table> tokens;
};

void initialise(const Gpt2Config& config, const std::string& name, const at::Tensor& value) {
  const torch::NoGradGuard no_grad;
  if (value.dim() == 1) {
    value.fill_(name.ends_with(".bias") ? 0 : 1);
    return;
  }
  // Two projections a layer add to the residual stream, whose variance should not grow with depth.
  const double writers =
      name.ends_with(".c_proj.weight") ? 2 * static_cast<double>(config.layers) : 1;
  value.normal_(0, config.initial_deviation / std::sqrt(writers));
}

}  // namespace

Blueprint blueprint_of(const Gpt2Config& config) {
  Blueprint model;
  model.blocks.push_back(
      {"transformer", [config] { return std::make_shared<Embeddings>(config); }});
  for (std::int64_t index = 0; index < config.layers; ++index) {
    model.blocks.push_back({fmt::format("transformer.h.{}", index),
                            [config, index] { return std::make_shared<Layer>(config, index); }});
  }
  model.blocks.push_back({"", [config] { return std::make_shared<Head>(config); }});
  model.ties = outline_of(config).ties;
  model.initialise = [config](const std::string& name, at::Tensor value) {
    initialise(config, name, value);
  };
  return model;
}

}  // namespace stretto::detail
