#include "apps/models/gpt2_config.hpp"

#include <string>

#include <fmt/format.h>

namespace stretto::detail::inline apps {
namespace {

BlockOutline layer_outline(const Gpt2Config& config, std::int64_t index) {
  const std::int64_t width = config.width;
  BlockOutline layer{
      .name = fmt::format("transformer.h.{}", index),
      .activations = {.whole_per_token = (config.residual_dropout > 0 ? 6 : 4) * width,
                      .split_per_token = (4 * width) + (2 * config.mlp_width),
                      // Dropout needs the scores, their mask and the product.
                      .split_per_pair = config.attention_dropout > 0 ? 3 * config.heads : 0},
      // Two multiply-adds for each feature and key, of which the causal mask leaves half.
      .multiply_adds_per_pair = width,
      .tensor_all_reduces = 4};
  const auto norm = [&](const char* name) {
    layer.parameters.push_back({layer.name + name + ".weight", {width}});
    layer.parameters.push_back({layer.name + name + ".bias", {width}});
  };
  const auto linear = [&](const char* name, std::int64_t inputs, std::int64_t outputs,
                          bool by_columns) {
    layer.parameters.push_back({layer.name + name + ".weight", {inputs, outputs}, true});
    layer.parameters.push_back({layer.name + name + ".bias", {outputs}, by_columns});
    layer.multiply_adds_per_token += inputs * outputs;
  };
  norm(".ln_1");
  linear(".attn.c_attn", width, 3 * width, true);
  linear(".attn.c_proj", width, width, false);
  norm(".ln_2");
  linear(".mlp.c_fc", width, config.mlp_width, true);
  linear(".mlp.c_proj", config.mlp_width, width, false);
  return layer;
}

}  // namespace

Gpt2Config read_gpt2_config(const JsonObject& json, std::optional<double> dropout) {
  if (json.is_set("add_cross_attention")) {
    json.refuse_key("add_cross_attention", "that is not supported");
  }

  // transformers takes its general names for these too, and prefers them.
  const auto either = [&](const char* general, const char* own) {
    return std::string(json.contains(general) ? general : own);
  };
  Gpt2Config config;
  config.vocabulary = read_extent(json, "vocab_size", config.vocabulary);
  config.positions =
      read_extent(json, either("max_position_embeddings", "n_positions"), config.positions);
  config.width = read_extent(json, either("hidden_size", "n_embd"), config.width);
  config.layers =
      read_extent(json, either("num_hidden_layers", "n_layer"), config.layers, max_layers);
  config.heads =
      read_heads(json, either("num_attention_heads", "n_head"), config.heads, config.width);
  config.mlp_width = read_extent(json, "n_inner", 4 * config.width, 4 * max_extent);
  config.activation = read_activation(json, "activation_function", config.activation);
  config.norm_epsilon = read_fraction(json, "layer_norm_epsilon", config.norm_epsilon);
  config.initial_deviation = read_initial_deviation(json, config.initial_deviation);
  const auto rate = [&](const char* key, double fallback) {
    return dropout ? *dropout : read_fraction(json, key, fallback);
  };
  config.embedding_dropout = rate("embd_pdrop", config.embedding_dropout);
  config.attention_dropout = rate("attn_pdrop", config.attention_dropout);
  config.residual_dropout = rate("resid_pdrop", config.residual_dropout);
  config.scale_by_head_width = read_bool(json, "scale_attn_weights", config.scale_by_head_width);
  config.scale_by_layer = read_bool(json, "scale_attn_by_inverse_layer_idx", config.scale_by_layer);
  config.tied = read_bool(json, "tie_word_embeddings", config.tied);
  return config;
}

ModelOutline outline_of(const Gpt2Config& config) {
  const std::int64_t width = config.width;
  ModelOutline outline{
      .class_name = "GPT2LMHeadModel",
      .vocabulary = config.vocabulary,
      .positions = config.positions,
      .width = width,
      .blocks = {{.name = "transformer",
                  .parameters = {{"transformer.wte.weight", {config.vocabulary, width}, true},
                                 {"transformer.wpe.weight", {config.positions, width}, true}},
                  .activations = {.whole_per_token = config.embedding_dropout > 0 ? width : 0},
                  .multiply_adds_per_token = width,
                  .tensor_all_reduces = 1}},
      .tensor_shares = {{"attention heads", config.heads, true},
                        {"MLP features", config.mlp_width},
                        {"tokens", config.vocabulary},
                        {"positions", config.positions}},
      .base_prefix = "transformer.",
      .obsolete_suffixes = {".attn.bias", ".attn.masked_bias"}};
  for (std::int64_t index = 0; index < config.layers; ++index) {
    outline.blocks.push_back(layer_outline(config, index));
  }
  add_head(outline, {{"transformer.ln_f.weight", {width}}, {"transformer.ln_f.bias", {width}}},
           config.tied);
  return outline;
}

}  // namespace stretto::detail::inline apps
