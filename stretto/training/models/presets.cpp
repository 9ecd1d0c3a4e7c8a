#include "stretto/training/models/presets.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace stretto::detail {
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

constexpr int byte_values = 256;

constexpr auto presets = std::to_array<Gpt2Preset>({
    {"gpt2-tiny", byte_values, 64, 2, 4, 96, 0},
    {"gpt2-nano", byte_values, 64, 4, 4, 128, 0},
    {"gpt2-mini", byte_values, 256, 6, 6, 384, 0.2},
    {"gpt2", 50257, 1024, 12, 12, 768, 0.1},
    {"gpt2-medium", 50257, 1024, 24, 16, 1024, 0.1},
    {"gpt2-large", 50257, 1024, 36, 20, 1280, 0.1},
    {"gpt2-xl", 50257, 1024, 48, 25, 1600, 0.1},
});

}  // namespace

std::string preset_names() {
  return fmt::format("{}", fmt::join(presets | std::views::transform(&Gpt2Preset::name), ", "));
}

std::optional<std::string> preset_config(std::string_view name) {
  const auto* preset = std::ranges::find(presets, name, &Gpt2Preset::name);
  if (preset == presets.end()) return std::nullopt;
  // GPT-2's last token ends a text. No byte does.
  const std::string end_of_text =
      preset->vocabulary == byte_values ? "null" : std::to_string(preset->vocabulary - 1);
  return fmt::format(
      R"({{"model_type": "gpt2", "activation_function": "gelu_new", "vocab_size": {0},
           "n_positions": {1}, "n_layer": {2}, "n_head": {3}, "n_embd": {4},
           "embd_pdrop": {5:.1f}, "attn_pdrop": {5:.1f}, "resid_pdrop": {5:.1f},
           "bos_token_id": {6}, "eos_token_id": {6}}})",
      preset->vocabulary, preset->positions, preset->layers, preset->heads, preset->width,
      preset->dropout, end_of_text);
}

}  // namespace stretto::detail
