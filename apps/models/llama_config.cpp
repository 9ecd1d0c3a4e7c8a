#include "apps/models/llama_config.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <ranges>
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

/// What a family has where its file is silent.
const std::map<std::string, LlamaConfig>& family_defaults() {
  static const std::map<std::string, LlamaConfig> all = [] {
    const LlamaConfig qwen2{.class_name = "Qwen2ForCausalLM",
                            .vocabulary = 151936,
                            .positions = 32768,
                            .mlp_width = 22016,
                            .attention_bias = true};
    LlamaConfig qwen3 = qwen2;
    qwen3.class_name = "Qwen3ForCausalLM";
    qwen3.attention_bias = false;
    qwen3.norms_heads = true;
    const LlamaConfig mistral{.class_name = "MistralForCausalLM",
                              .positions = 131072,
                              .key_value_heads = 8,
                              .mlp_width = 14336};
    return std::map<std::string, LlamaConfig>{
        {"llama", {}}, {"mistral", mistral}, {"qwen2", qwen2}, {"qwen3", qwen3}};
  }();
  return all;
}

void read_yarn(const JsonObject& json, double original_positions, std::int64_t head_width,
               RotaryConfig& rotary) {
  const auto given = [&](const char* key) { return json.number(key).value_or(0); };
  const auto gain_for = [&](double weight) {
    return 1 + (0.1 * weight * std::log(std::max(rotary.slowing, 1.0)));
  };
  const bool has_weights = given("mscale") != 0 && given("mscale_all_dim") != 0;
  rotary.gain = positive(
      json, "attention_factor",
      has_weights ? gain_for(given("mscale")) / gain_for(given("mscale_all_dim")) : gain_for(1));

  // The number of the frequency that turns so often over the original positions.
  const auto width = static_cast<double>(head_width);
  const auto turning = [&](const char* key, double usual) {
    const double turns = given(key) == 0 ? usual : positive(json, key);
    return width * std::log(original_positions / (2 * std::numbers::pi * turns)) /
           (2 * std::log(rotary.base));
  };
  RotaryRamp ramp{turning("beta_fast", 32), turning("beta_slow", 1)};
  if (read_bool(json, "truncate", true)) ramp = {std::floor(ramp.first), std::ceil(ramp.last)};
  ramp = {std::max(ramp.first, 0.0), std::min(ramp.last, width - 1)};
  if (ramp.first == ramp.last) ramp.last += 0.001;
  rotary.ramp = ramp;
}

/// Old files have "rope_theta" beside "rope_scaling", and new ones all in "rope_parameters". Where
/// a file has a value twice, the one that transformers takes wins.
RotaryConfig read_rotary(const JsonObject& json, std::int64_t positions, std::int64_t head_width) {
  RotaryConfig rotary;
  rotary.base = positive(json, "rope_theta", rotary.base);
  refuse_partial_rotation(json);
  const auto inner = json.object(json.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  if (!inner) return rotary;

  rotary.base = positive(*inner, "rope_theta", rotary.base);
  refuse_partial_rotation(*inner);
  const std::string type_key = inner->contains("rope_type") ? "rope_type" : "type";
  const std::string type = inner->string(type_key).value_or("default");
  // Dynamic scaling begins only past the model's positions, where no sample reaches.
  if (type == "default" || type == "dynamic") return rotary;
  if (type != "linear" && type != "llama3" && type != "yarn") {
    inner->refuse_key(type_key, "the supported ones are default, dynamic, linear, llama3, yarn");
  }
  rotary.slowing = positive(*inner, "factor");
  if (type == "linear") return rotary;

  const std::string original = "original_max_position_embeddings";
  const double original_positions =
      positive(json.contains(original) ? json : *inner, original, static_cast<double>(positions));
  if (type == "yarn") {
    read_yarn(*inner, original_positions, head_width, rotary);
    return rotary;
  }
  const RotaryBand band{.original_positions = original_positions,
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

/// Mistral's window is in every layer. Qwen's must be turned on, and is in the later ones. A list
/// of "layer_types" overrides both.
std::vector<std::int64_t> read_windows(const JsonObject& json, const std::string& family,
                                       std::int64_t layers) {
  std::vector<std::int64_t> windows(layers);
  if (family == "llama") return windows;
  const bool is_on =
      (family == "mistral" || read_bool(json, "use_sliding_window", false)) &&
      (!json.contains("sliding_window") || json.integer("sliding_window").has_value());
  const std::int64_t window = is_on ? read_extent(json, "sliding_window", 4096, INT32_MAX) : 0;
  const std::int64_t first =
      family == "mistral" ? 0 : json.integer("max_window_layers").value_or(28);
  const auto types = json.strings("layer_types");
  if (types && std::ssize(*types) != layers) {
    json.refuse_key("layer_types", fmt::format("it must name {} layers", layers));
  }
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const bool slides = types ? (*types)[layer] == "sliding_attention" : layer >= first;
    if (types && !slides && (*types)[layer] != "full_attention") {
      json.refuse_key("layer_types", "the supported ones are full_attention, sliding_attention");
    }
    if (slides) windows[layer] = window;
  }
  return windows;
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
  linear(".self_attn.o_proj", queries, width, config.attention_output_bias, false);
  if (config.norms_heads) {
    layer.parameters.push_back({layer.name + ".self_attn.q_norm.weight", {config.head_width}});
    layer.parameters.push_back({layer.name + ".self_attn.k_norm.weight", {config.head_width}});
    layer.activations.split_per_token += queries + keys;
  }
  linear(".mlp.gate_proj", width, config.mlp_width, config.mlp_bias, true);
  linear(".mlp.up_proj", width, config.mlp_width, config.mlp_bias, true);
  linear(".mlp.down_proj", config.mlp_width, width, config.mlp_bias, false);
  layer.parameters.push_back({layer.name + ".input_layernorm.weight", {width}});
  layer.parameters.push_back({layer.name + ".post_attention_layernorm.weight", {width}});
  return layer;
}

}  // namespace

std::vector<std::string> llama_families() {
  const auto names = std::views::keys(family_defaults());
  return {names.begin(), names.end()};
}

LlamaConfig read_llama_config(const JsonObject& json, std::optional<double> dropout) {
  const std::string family = json.string("model_type").value_or("llama");
  LlamaConfig config = family_defaults().at(family);
  config.vocabulary = read_extent(json, "vocab_size", config.vocabulary);
  // Rotary positions have no embedding table, so their number may be large.
  config.positions = read_extent(json, "max_position_embeddings", config.positions, INT32_MAX);
  config.width = read_extent(json, "hidden_size", config.width);
  config.layers = read_extent(json, "num_hidden_layers", config.layers, max_layers);
  config.heads = family == "llama"
                     ? read_heads(json, "num_attention_heads", config.heads, config.width)
                     : read_extent(json, "num_attention_heads", config.heads);
  const bool follows_heads = family == "llama" || json.contains("num_key_value_heads");
  config.key_value_heads = read_extent(json, "num_key_value_heads",
                                       follows_heads ? config.heads : config.key_value_heads);
  if (config.heads % config.key_value_heads != 0) {
    json.refuse_key("num_key_value_heads",
                    fmt::format("it must divide the {} attention heads", config.heads));
  }
  config.head_width = read_extent(
      json, "head_dim", family == "qwen3" ? config.head_width : config.width / config.heads,
      max_extent / config.heads);
  if (config.head_width % 2 != 0) {
    json.refuse_key("head_dim", fmt::format("rotary positions need heads of even width, not {}",
                                            config.head_width));
  }
  config.mlp_width = read_extent(json, "intermediate_size", config.mlp_width, 4 * max_extent);
  config.activation = read_activation(json, "hidden_act", config.activation);
  config.rotary = read_rotary(json, config.positions, config.head_width);
  config.windows = read_windows(json, family, config.layers);
  config.norm_epsilon = read_fraction(json, "rms_norm_eps", config.norm_epsilon);
  config.initial_deviation = read_initial_deviation(json, config.initial_deviation);
  config.attention_dropout = dropout ? *dropout : read_fraction(json, "attention_dropout", 0);
  config.padding = read_padding(json, config.vocabulary);
  if (family == "llama" || family == "qwen3") {
    config.attention_output_bias = config.attention_bias = read_bool(json, "attention_bias", false);
  }
  config.mlp_bias = family == "llama" && read_bool(json, "mlp_bias", false);
  config.tied = read_bool(json, "tie_word_embeddings", config.tied);
  return config;
}

ModelOutline outline_of(const LlamaConfig& config) {
  const std::string embedding = "model.embed_tokens.weight";
  ModelOutline outline{
      .class_name = config.class_name,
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
