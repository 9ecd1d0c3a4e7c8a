#include "apps/models/presets.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline apps {
namespace {

struct Gpt2Preset {
  std::string_view name;
  int vocabulary;
  int positions;
  int layers;
  int heads;
  int width;
  double dropout;
};

struct LlamaPreset {
  std::string_view name;
  int vocabulary;
  int positions;
  int layers;
  int heads;
  int key_value_heads;
  int width;
  int mlp_width;
  bool tied;
  /// Llama 3's scaling of the rotary positions, or 1 for none.
  int slowing;
};

constexpr int byte_values = 256;

constexpr auto gpt2_presets = std::to_array<Gpt2Preset>({
    {"gpt2-tiny", byte_values, 64, 2, 4, 96, 0},
    {"gpt2-nano", byte_values, 64, 4, 4, 128, 0},
    {"gpt2-mini", byte_values, 256, 6, 6, 384, 0.2},
    {"gpt2", 50257, 1024, 12, 12, 768, 0.1},
    {"gpt2-medium", 50257, 1024, 24, 16, 1024, 0.1},
    {"gpt2-large", 50257, 1024, 36, 20, 1280, 0.1},
    {"gpt2-xl", 50257, 1024, 48, 25, 1600, 0.1},
});

// The large ones have the shapes of Llama 3.2 1B and Llama 3.1 8B.
constexpr auto llama_presets = std::to_array<LlamaPreset>({
    {"llama-tiny", byte_values, 256, 4, 8, 4, 96, 256, true, 1},
    {"llama-1b", 128256, 131072, 16, 32, 8, 2048, 8192, true, 32},
    {"llama-8b", 128256, 131072, 32, 32, 8, 4096, 14336, false, 8},
});

std::string config_of(const Gpt2Preset& preset) {
  // GPT-2's last token marks the end of a text. A vocabulary of bytes has no such token.
  const Json end_of_text = preset.vocabulary == byte_values ? Json() : Json(preset.vocabulary - 1);
  return json_compact({{"model_type", "gpt2"},
                       {"activation_function", "gelu_new"},
                       {"vocab_size", preset.vocabulary},
                       {"n_positions", preset.positions},
                       {"n_layer", preset.layers},
                       {"n_head", preset.heads},
                       {"n_embd", preset.width},
                       {"embd_pdrop", preset.dropout},
                       {"attn_pdrop", preset.dropout},
                       {"resid_pdrop", preset.dropout},
                       {"bos_token_id", end_of_text},
                       {"eos_token_id", end_of_text}});
}

std::string config_of(const LlamaPreset& preset) {
  const Json scaling{{"rope_type", "llama3"},
                     {"factor", static_cast<double>(preset.slowing)},
                     {"low_freq_factor", 1.0},
                     {"high_freq_factor", 4.0},
                     {"original_max_position_embeddings", 8192}};
  const bool has_bytes = preset.vocabulary == byte_values;
  return json_compact({{"model_type", "llama"},
                       {"hidden_act", "silu"},
                       {"rms_norm_eps", 1e-5},
                       {"vocab_size", preset.vocabulary},
                       {"max_position_embeddings", preset.positions},
                       {"num_hidden_layers", preset.layers},
                       {"num_attention_heads", preset.heads},
                       {"num_key_value_heads", preset.key_value_heads},
                       {"hidden_size", preset.width},
                       {"intermediate_size", preset.mlp_width},
                       {"tie_word_embeddings", preset.tied},
                       {"rope_theta", 500000.0},
                       {"rope_scaling", preset.slowing == 1 ? Json() : scaling},
                       {"bos_token_id", has_bytes ? Json() : Json(128000)},
                       {"eos_token_id", has_bytes ? Json() : Json(128001)}});
}

}  // namespace

std::string preset_names() {
  return fmt::format("{}, {}",
                     fmt::join(gpt2_presets | std::views::transform(&Gpt2Preset::name), ", "),
                     fmt::join(llama_presets | std::views::transform(&LlamaPreset::name), ", "));
}

std::optional<std::string> preset_config(std::string_view name) {
  const auto* gpt2 = std::ranges::find(gpt2_presets, name, &Gpt2Preset::name);
  if (gpt2 != gpt2_presets.end()) return config_of(*gpt2);
  const auto* llama = std::ranges::find(llama_presets, name, &LlamaPreset::name);
  if (llama != llama_presets.end()) return config_of(*llama);
  return std::nullopt;
}

}  // namespace stretto::detail::inline apps
