#include "stretto/training/models/gpt2_config.hpp"

#include <map>
#include <ranges>
#include <string>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace stretto::detail {
namespace {

// Far past any real model, and small enough that counting parameters cannot overflow.
constexpr std::int64_t max_extent = std::int64_t{1} << 22;
constexpr std::int64_t max_layers = 10'000;

std::int64_t extent(const JsonObject& json, const std::string& key, std::int64_t fallback,
                    std::int64_t most = max_extent) {
  const std::int64_t value = json.integer(key).value_or(fallback);
  if (value < 1 || value > most) json.refuse_key(key, fmt::format("it must be 1 to {}", most));
  return value;
}

double fraction(const JsonObject& json, const std::string& key, double fallback) {
  const double value = json.number(key).value_or(fallback);
  if (value < 0 || value >= 1) json.refuse_key(key, "it must be at least 0 and less than 1");
  return value;
}

/// Python takes null for false.
bool truth(const JsonObject& json, const std::string& key, bool fallback) {
  return json.contains(key) ? json.boolean(key).value_or(false) : fallback;
}

Activation activation(const JsonObject& json) {
  const std::map<std::string, Activation> known = {{"gelu", Activation::gelu},
                                                   {"gelu_python", Activation::gelu},
                                                   {"gelu_new", Activation::gelu_tanh},
                                                   {"gelu_fast", Activation::gelu_tanh},
                                                   {"gelu_pytorch_tanh", Activation::gelu_tanh},
                                                   {"quick_gelu", Activation::quick_gelu},
                                                   {"relu", Activation::relu},
                                                   {"silu", Activation::silu},
                                                   {"swish", Activation::silu}};
  const auto found = known.find(json.string("activation_function").value_or("gelu_new"));
  if (found == known.end()) {
    json.refuse_key("activation_function", fmt::format("the supported ones are {}",
                                                       fmt::join(std::views::keys(known), ", ")));
  }
  return found->second;
}

}  // namespace

Gpt2Config read_gpt2_config(const JsonObject& json, std::optional<double> dropout) {
  for (const char* key : {"add_cross_attention", "pruned_heads"}) {
    if (json.is_set(key)) json.refuse_key(key, "that is not supported");
  }
  if (!truth(json, "is_causal", true)) json.refuse_key("is_causal", "that is not supported");

  // transformers takes its general names for these too, and prefers them.
  const auto either = [&](const char* general, const char* own) {
    return std::string(json.contains(general) ? general : own);
  };
  Gpt2Config config;
  config.vocabulary = extent(json, "vocab_size", config.vocabulary);
  config.positions =
      extent(json, either("max_position_embeddings", "n_positions"), config.positions);
  config.width = extent(json, either("hidden_size", "n_embd"), config.width);
  config.layers = extent(json, either("num_hidden_layers", "n_layer"), config.layers, max_layers);
  const std::string heads_key = either("num_attention_heads", "n_head");
  config.heads = extent(json, heads_key, config.heads);
  if (config.width % config.heads != 0) {
    json.refuse_key(heads_key, fmt::format("{} heads do not divide the width of {}", config.heads,
                                           config.width));
  }
  config.mlp_width = extent(json, "n_inner", 4 * config.width, 4 * max_extent);
  config.activation = activation(json);
  config.norm_epsilon = fraction(json, "layer_norm_epsilon", config.norm_epsilon);
  config.initial_deviation = json.number("initializer_range").value_or(config.initial_deviation);
  if (config.initial_deviation < 0) json.refuse_key("initializer_range", "it must be at least 0");
  const auto rate = [&](const char* key, double fallback) {
    return dropout ? *dropout : fraction(json, key, fallback);
  };
  config.embedding_dropout = rate("embd_pdrop", config.embedding_dropout);
  config.attention_dropout = rate("attn_pdrop", config.attention_dropout);
  config.residual_dropout = rate("resid_pdrop", config.residual_dropout);
  config.scale_by_head_width = truth(json, "scale_attn_weights", config.scale_by_head_width);
  config.scale_by_layer = truth(json, "scale_attn_by_inverse_layer_idx", config.scale_by_layer);
  config.tied = truth(json, "tie_word_embeddings", config.tied);
  return config;
}

ModelOutline outline_of(const Gpt2Config& config) {
  const std::int64_t width = config.width;
  ModelOutline outline{
      .class_name = "GPT2LMHeadModel",
      .vocabulary = config.vocabulary,
      .positions = config.positions,
      .parameters = {{"transformer.wte.weight", {config.vocabulary, width}},
                     {"transformer.wpe.weight", {config.positions, width}}},
      .base_prefix = "transformer.",
      .obsolete_suffixes = {".attn.bias", ".attn.masked_bias"},
      .activations_per_token =
          (config.layers * ((10 * width) + (2 * config.mlp_width))) + (3 * config.vocabulary),
      // Dropout needs the scores, their mask and the product.
      .activations_per_pair = config.attention_dropout > 0 ? 3 * config.layers * config.heads : 0};
  const auto add = [&](const std::string& name, const std::vector<std::int64_t>& weight_shape) {
    outline.parameters.push_back({name + ".weight", weight_shape});
    outline.parameters.push_back({name + ".bias", {weight_shape.back()}});
  };
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string prefix = fmt::format("transformer.h.{}.", layer);
    add(prefix + "ln_1", {width});
    add(prefix + "attn.c_attn", {width, 3 * width});
    add(prefix + "attn.c_proj", {width, width});
    add(prefix + "ln_2", {width});
    add(prefix + "mlp.c_fc", {width, config.mlp_width});
    add(prefix + "mlp.c_proj", {config.mlp_width, width});
  }
  add("transformer.ln_f", {width});
  if (config.tied) {
    outline.ties["lm_head.weight"] = "transformer.wte.weight";
  } else {
    outline.parameters.push_back({"lm_head.weight", {config.vocabulary, width}});
  }
  return outline;
}

}  // namespace stretto::detail
