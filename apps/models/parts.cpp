#include "apps/models/parts.hpp"

#include <optional>

#include <torch/types.h>
#include <torch/utils.h>

#include "apps/models/fused.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline apps {

Linear blank_linear(std::int64_t inputs, std::int64_t outputs, LinearOptions options) {
  options.skip_init = true;
  return Linear(inputs, outputs, options);
}

Embedding blank_embedding(std::int64_t rows, std::int64_t width,
                          std::optional<std::int64_t> padding) {
  return Embedding(rows, width, padding, /*skip_init=*/true);
}

at::Tensor activate(Activation activation, const at::Tensor& x) {
  switch (activation) {
    case Activation::gelu:
      return at::gelu(x);
    case Activation::gelu_tanh:
      return can_fuse(x) ? fused_gelu(x) : at::gelu(x, "tanh");
    case Activation::quick_gelu:
      return x * at::sigmoid(1.702 * x);
    case Activation::relu:
      return at::relu(x);
    case Activation::silu:
      break;
  }
  return at::silu(x);
}

at::Tensor gated(Activation activation, const at::Tensor& gate, const at::Tensor& up) {
  return activation == Activation::silu && can_fuse(gate) ? fused_swiglu(gate, up)
                                                          : activate(activation, gate) * up;
}

Norm::Norm(const NormOptions& options)
    : options_(options), weight_(register_parameter("weight", torch::ones({options.width}))) {
  if (options.kind == NormOptions::Kind::layer) {
    bias_ = register_parameter("bias", torch::zeros({options.width}));
  }
}

at::Tensor Norm::normalise(const at::Tensor& x, const at::Tensor& gain) const {
  if (options_.kind == NormOptions::Kind::layer) {
    return at::layer_norm(x, {options_.width}, gain, bias_, options_.epsilon);
  }
  return can_fuse(x) ? fused_rms_norm(x, gain, options_.epsilon)
                     : at::rms_norm(x, {options_.width}, gain, options_.epsilon);
}

at::Tensor attend(const Heads& heads, double scale, double dropout, const LinearImpl& source,
                  std::int64_t window) {
  std::optional<SplitRandom> random;
  if (dropout > 0) random.emplace(source);
  const at::Tensor queries = heads.queries.transpose(1, 2);
  at::Tensor keys = heads.keys.transpose(1, 2);
  at::Tensor values = heads.values.transpose(1, 2);
  // Only some of a GPU's fused kernels take grouped heads, and none of them in fp32. The kernel
  // that LibTorch falls back on keeps a score for every pair of tokens.
  const std::int64_t group = queries.size(1) / keys.size(1);
  std::optional<at::Tensor> mask;
  if (const std::int64_t length = queries.size(2); window > 0 && window < length) {
    mask = at::ones({length, length}, queries.options().dtype(at::kBool)).tril().triu(1 - window);
  }
  if (group > 1 && !queries.is_cpu() &&
      (mask || detail::is_causal_attention_unfused(queries, keys, values, dropout, scale))) {
    keys = keys.repeat_interleave(group, 1);
    values = values.repeat_interleave(group, 1);
  }
  const at::Tensor mixed = at::scaled_dot_product_attention(
      queries, keys, values, mask, dropout, /*is_causal=*/!mask, scale,
      /*enable_gqa=*/keys.size(1) != queries.size(1));
  return mixed.transpose(1, 2).flatten(2);
}

Head::Head(const std::string& body, const std::string& norm, const NormOptions& options,
           std::int64_t vocabulary)
    : norm_(add_child<Norm>(*add_child<Module>(*this, body), norm, options)),
      logits_(register_module("lm_head", blank_linear(options.width, vocabulary,
                                                      {.split = Split::columns, .bias = false}))) {}

Tensors Head::forward(const Tensors& inputs) { return {logits_(norm_->forward(inputs.at(0)))}; }

Tensors Head::forward_with_targets(const Tensors& inputs, const Tensors& targets) {
  return {logits_->cross_entropy(norm_->forward(inputs.at(0)), targets.at(0))};
}

void initialise(const std::string& name, const at::Tensor& value, double deviation) {
  const torch::NoGradGuard no_grad;
  if (value.dim() == 1) {
    value.fill_(name.ends_with(".bias") ? 0 : 1);
  } else {
    value.normal_(0, deviation);
  }
}

}  // namespace stretto::detail::inline apps
