#include "apps/models/presets.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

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
  const std::string end_of_text =
      preset.vocabulary == byte_values ? "null" : std::to_string(preset.vocabulary - 1);
  return fmt::format(
      R"({{"model_type": "gpt2", "activation_function": "gelu_new", "vocab_size": {0},
           "n_positions": {1}, "n_layer": {2}, "n_head": {3}, "n_embd": {4},
           "embd_pdrop": {5:.1f}, "attn_pdrop": {5:.1f}, "resid_pdrop": {5:.1f},
           "bos_token_id": {6}, "eos_token_id": {6}}})",
      preset.vocabulary, preset.positions, preset.layers, preset.heads, preset.width,
      preset.dropout, end_of_text);
}

std::string config_of(const LlamaPreset& preset) {
  const std::string scaling = fmt::format(
      R"({{"rope_type": "llama3", "factor": {}.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
           "original_max_position_embeddings": 8192}})",
      preset.slowing);
  const bool has_bytes = preset.vocabulary == byte_values;
  return fmt::format(
      R"({{"model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-5, "vocab_size": {},
           "max_position_embeddings": {}, "num_hidden_layers": {}, "num_attention_heads": {},
           "num_key_value_heads": {}, "hidden_size": {}, "intermediate_size": {},
           "tie_word_embeddings": {}, "rope_theta": 500000.0, "rope_scaling": {},
           "bos_token_id": {}, "eos_token_id": {}}})",
      preset.vocabulary, preset.positions, preset.layers, preset.heads, preset.key_value_heads,
      preset.width, preset.mlp_width, preset.tied, preset.slowing == 1 ? "null" : scaling,
      has_bytes ? "null" : "128000", has_bytes ? "null" : "128001");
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
