// The config.json of Llama, and of the families that are settings of it: Mistral, Qwen2 and Qwen3.
// Every key that changes the maths is honoured here or refused by name.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "apps/models/config_keys.hpp"
#include "apps/models/outline.hpp"

namespace stretto::detail::inline apps {

/// Llama 3's RoPE scaling slows only the low frequencies. A rotation that makes fewer than `low`
/// turns over the original positions is slowed in full, and one that makes more than `high` not at
/// all.
struct RotaryBand {
  double original_positions = 0;
  double low = 0;
  double high = 0;
};

/// YaRN slows the frequencies from the one numbered `last` in full, and those up to `first` not at
/// all.
struct RotaryRamp {
  double first = 0;
  double last = 0;
};

struct RotaryConfig {
  double base = 10'000;
  /// The RoPE scaling factor, by which frequencies are divided. Without a band or a ramp, it
  /// applies to all of them.
  double slowing = 1;
  std::optional<RotaryBand> band;
  std::optional<RotaryRamp> ramp;
  /// Queries and keys are multiplied by it.
  double gain = 1;
};

/// The defaults are those of transformers.
struct LlamaConfig {
  std::string class_name = "LlamaForCausalLM";
  std::int64_t vocabulary = 32000;
  std::int64_t positions = 2048;
  std::int64_t width = 4096;
  std::int64_t layers = 32;
  std::int64_t heads = 32;
  std::int64_t key_value_heads = 32;
  std::int64_t head_width = 128;
  std::int64_t mlp_width = 11008;
  Activation activation = Activation::silu;
  RotaryConfig rotary;
  double norm_epsilon = 1e-6;
  double initial_deviation = 0.02;
  double attention_dropout = 0;
  /// The token whose embedding gets no gradient from being looked up.
  std::optional<std::int64_t> padding;
  /// How many tokens each layer's attention sees, its own included, or 0 for all.
  std::vector<std::int64_t> windows;
  /// Of the projections onto the heads, and back from them.
  bool attention_bias = false;
  bool attention_output_bias = false;
  /// Each head of the queries and keys has an RMS norm.
  bool norms_heads = false;
  bool mlp_bias = false;
  bool tied = false;
};

/// The values of "model_type" that it reads.
std::vector<std::string> llama_families();

/// `dropout` overrides the rate. Throws a UsageError.
LlamaConfig read_llama_config(const JsonObject& json, std::optional<double> dropout);

ModelOutline outline_of(const LlamaConfig& config);

}  // namespace stretto::detail::inline apps
