#include "apps/models/llama_config.hpp"

#include <string>

#include <fmt/format.h>

namespace stretto::detail::inline apps {
namespace {

double positive(const JsonObject& json, const std::string& key,
                std::optional<double> fallback = {}) {
  const double value = json.number(key).value_or(fallback.value_or(0));
  if (value <= 0) json.refuse_key(key, "it must be a number above 0");
  return value;
}

void refuse_partial_rotation(const JsonObject& json) {
  if (json.number("partial_rotary_factor").value_or(1) != 1) {
    json.refuse_key("partial_rotary_factor", "only 1 is supported");
  }
}

/// Old files have "rope_theta" beside "rope_scaling", and new ones all in "rope_parameters". Where
/// a file has a value twice, the one that transformers takes wins.
RotaryConfig read_rotary(const JsonObject& json, std::int64_t positions) {
  RotaryConfig rotary;
  rotary.base = positive(json, "rope_theta", rotary.base);
  refuse_partial_rotation(json);
  const auto inner = json.object(json.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  if (!inner) return rotary;

  rotary.base = positive(*inner, "rope_theta", rotary.base);
  refuse_partial_rotation(*inner);
  const std::string type_key = inner->contains("rope_type") ? "rope_type" : "type";
  const std::string type = inner->string(type_key).value_or("default");
  if (type == "default") return rotary;
  if (type != "linear" && type != "llama3") {
    inner->refuse_key(type_key, "the supported ones are default, linear, llama3");
  }
  rotary.slowing = positive(*inner, "factor");
  if (type == "linear") return rotary;

  const std::string original = "original_max_position_embeddings";
  const RotaryBand band{.original_positions = positive(json.contains(original) ? json : *inner,
                                                       original, static_cast<double>(positions)),
                        .low = positive(*inner, "low_freq_factor"),
                        .high = positive(*inner, "high_freq_factor")};
  if (band.high <= band.low) {
    inner->refuse_key("high_freq_factor", "it must be above \"low_freq_factor\"");
  }
  rotary.band = band;
  return rotary;
}

/// As PyTorch's embedding does, it counts a negative id from the end. Early files have -1.
std::optional<std::int64_t> read_padding(const JsonObject& json, std::int64_t vocabulary) {
  const auto id = json.integer("pad_token_id");
  if (!id) return std::nullopt;
  if (*id < -vocabulary || *id >= vocabulary) {
    json.refuse_key("pad_token_id", fmt::format("the vocabulary has only {} tokens", vocabulary));
  }
  return *id < 0 ? *id + vocabulary : *id;
}

BlockOutline layer_outline(const LlamaConfig& config, std::int64_t index) {
  const std::int64_t width = config.width;
  const std::int64_t queries = config.heads * config.head_width;
  const std::int64_t keys = config.key_value_heads * config.head_width;
  BlockOutline layer{
      .name = fmt::format("model.layers.{}", index),
      .activations = {.whole_per_token = 6 * width,
                      .split_per_token = (2 * queries) + (2 * keys) + (4 * config.mlp_width),
                      // Dropout needs the scores, their mask and the product.
                      .split_per_pair = config.attention_dropout > 0 ? 3 * config.heads : 0,
                      .repeated_per_token = 2 * (queries - keys),
                      .unfused_whole_per_token = 2 * width,
                      .unfused_split_per_token =
                          config.activation == Activation::silu ? config.mlp_width : 0},
      // Two multiply-adds for each feature and key, of which the causal mask leaves half.
      .multiply_adds_per_pair = queries,
      .tensor_all_reduces = 4};
  const auto linear = [&](const char* name, std::int64_t inputs, std::int64_t outputs, bool bias,
                          bool by_columns) {
    const std::string prefix = layer.name + name;
    layer.parameters.push_back({prefix + ".weight", {outputs, inputs}, true});
    if (bias) layer.parameters.push_back({prefix + ".bias", {outputs}, by_columns});
    layer.multiply_adds_per_token += inputs * outputs;
  };
  linear(".self_attn.q_proj", width, queries, config.attention_bias, true);
  linear(".self_attn.k_proj", width, keys, config.attention_bias, true);
  linear(".self_attn.v_proj", width, keys, config.attention_bias, true);
  linear(".self_attn.o_proj", queries, width, config.attention_bias, false);
  linear(".mlp.gate_proj", width, config.mlp_width, config.mlp_bias, true);
  linear(".mlp.up_proj", width, config.mlp_width, config.mlp_bias, true);
  linear(".mlp.down_proj", config.mlp_width, width, config.mlp_bias, false);
  layer.parameters.push_back({layer.name + ".input_layernorm.weight", {width}});
  layer.parameters.push_back({layer.name + ".post_attention_layernorm.weight", {width}});
  return layer;
}

}  // namespace

LlamaConfig read_llama_config(const JsonObject& json, std::optional<double> dropout) {
  LlamaConfig config;
  config.vocabulary = read_extent(json, "vocab_size", config.vocabulary);
  // Rotary positions have no embedding table, so their number may be large.
  config.positions = read_extent(json, "max_position_embeddings", config.positions, INT32_MAX);
  config.width = read_extent(json, "hidden_size", config.width);
  config.layers = read_extent(json, "num_hidden_layers", config.layers, max_layers);
  config.heads = read_heads(json, "num_attention_heads", config.heads, config.width);
  config.key_value_heads = read_extent(json, "num_key_value_heads", config.heads);
  if (config.heads % config.key_value_heads != 0) {
    json.refuse_key("num_key_value_heads",
                    fmt::format("it must divide the {} attention heads", config.heads));
  }
  config.head_width =
      read_extent(json, "head_dim", config.width / config.heads, max_extent / config.heads);
  if (config.head_width % 2 != 0) {
    json.refuse_key("head_dim", fmt::format("rotary positions need heads of even width, not {}",
                                            config.head_width));
  }
  config.mlp_width = read_extent(json, "intermediate_size", config.mlp_width, 4 * max_extent);
  config.activation = read_activation(json, "hidden_act", config.activation);
  config.rotary = read_rotary(json, config.positions);
  config.norm_epsilon = read_fraction(json, "rms_norm_eps", config.norm_epsilon);
  config.initial_deviation = read_initial_deviation(json, config.initial_deviation);
  config.attention_dropout = dropout ? *dropout : read_fraction(json, "attention_dropout", 0);
  config.padding = read_padding(json, config.vocabulary);
  config.attention_bias = read_bool(json, "attention_bias", config.attention_bias);
  config.mlp_bias = read_bool(json, "mlp_bias", config.mlp_bias);
  config.tied = read_bool(json, "tie_word_embeddings", config.tied);
  return config;
}

ModelOutline outline_of(const LlamaConfig& config) {
  const std::string embedding = "model.embed_tokens.weight";
  ModelOutline outline{
      .class_name = "LlamaForCausalLM",
      .vocabulary = config.vocabulary,
      .positions = config.positions,
      .width = config.width,
      .blocks = {{.name = "model",
                  .parameters = {{embedding, {config.vocabulary, config.width}, true}},
                  .multiply_adds_per_token = config.width,
                  .tensor_all_reduces = 1}},
      .tensor_shares = {{"attention heads", config.heads, true},
                        {"key-value heads", config.key_value_heads, true},
                        {"MLP features", config.mlp_width},
                        {"tokens", config.vocabulary}},
      .base_prefix = "model.",
      .obsolete_suffixes = {"rotary_emb.inv_freq"}};
  for (std::int64_t index = 0; index < config.layers; ++index) {
    outline.blocks.push_back(layer_outline(config, index));
  }
  add_head(outline, {{"model.norm.weight", {config.width}}}, config.tied);
  return outline;
}

}  // namespace stretto::detail::inline apps
