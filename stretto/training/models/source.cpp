#include "stretto/training/models/source.hpp"

#include <array>
#include <string_view>
#include <system_error>

#include "stretto/training/models/presets.hpp"
#include "stretto/training/models/weights.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

struct Companion {
  std::string_view name;
  bool is_tokenizer;
};

constexpr auto companions = std::to_array<Companion>({
    {"tokenizer.json", true},
    {"tokenizer.model", true},
    {"tokenizer_config.json", true},
    {"vocab.json", true},
    {"vocab.txt", true},
    {"merges.txt", true},
    {"added_tokens.json", false},
    {"special_tokens_map.json", false},
    {"chat_template.jinja", false},
    {"generation_config.json", false},
});

Architecture read_architecture(const JsonObject& config, std::optional<double> dropout) {
  const auto type = config.string("model_type");
  if (type != "gpt2" && type != "llama") {
    config.refuse_key("model_type", R"(the supported types are "gpt2" and "llama")");
  }
  if (config.is_set("auto_map")) config.refuse_key("auto_map", "custom code is not supported");
  if (config.is_set("quantization_config")) {
    config.refuse_key("quantization_config", "quantized models are not supported");
  }
  if (config.is_set("pruned_heads")) config.refuse_key("pruned_heads", "that is not supported");
  if (!read_truth(config, "is_causal", true))
    config.refuse_key("is_causal", "that is not supported");
  if (type == "llama") return read_llama_config(config, dropout);
  return read_gpt2_config(config, dropout);
}

ModelSource from_config(const JsonObject& config, std::optional<double> dropout) {
  const Architecture architecture = read_architecture(config, dropout);
  return {.config = config,
          .architecture = architecture,
          .outline = std::visit([](const auto& each) { return outline_of(each); }, architecture)};
}

ModelSource from_folder(const fs::path& folder, std::optional<double> dropout) {
  ModelSource source = from_config(JsonObject::read(folder / "config.json"), dropout);
  source.folder = folder;
  source.weights = find_weights(folder, source.outline);
  source.companions = companions_in(folder);
  // One that cannot be read should stop the run now, and not when it saves.
  for (const fs::path& companion : source.companions) const MappedFile readable(companion);
  source.has_tokenizer = std::ranges::any_of(companions, [&](const Companion& each) {
    return each.is_tokenizer && is_taken(folder / each.name);
  });
  return source;
}

}  // namespace

JsonObject config_to_save(const ModelSource& source) {
  return source.config.with("architectures", "[" + json_string(source.outline.class_name) + "]");
}

std::vector<fs::path> companions_in(const fs::path& folder) {
  std::vector<fs::path> found;
  for (const Companion& companion : companions) {
    if (is_taken(folder / companion.name)) found.push_back(folder / companion.name);
  }
  return found;
}

ModelSource open_model(const std::string& folder_or_preset, std::optional<double> dropout) {
  const fs::path path = folder_or_preset;
  const auto preset = preset_config(folder_or_preset);
  if (preset && !is_taken(path / "config.json")) {
    return from_config(JsonObject::parse(*preset, path), dropout);
  }
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return from_folder(path, dropout);
  if (fs::exists(path, ignored)) {
    refuse(path, "is a file; --model takes the folder that holds config.json");
  }
  refuse(path, "no such folder, and no such preset; the presets are " + preset_names());
}

}  // namespace stretto::detail
