#include "apps/models/source.hpp"

#include <algorithm>
#include <array>
#include <string_view>
#include <system_error>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "apps/models/hub_cache.hpp"
#include "apps/models/presets.hpp"
#include "apps/models/weights.hpp"
#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

struct Sidecar {
  std::string_view name;
  bool is_tokenizer;
};

constexpr auto sidecars = std::to_array<Sidecar>({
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
  const std::vector<std::string> families = llama_families();
  const bool is_llama = std::ranges::count(families, type.value_or("")) > 0;
  if (type != "gpt2" && !is_llama) {
    config.refuse_key("model_type",
                      fmt::format("the supported types are gpt2, {}", fmt::join(families, ", ")));
  }
  if (config.is_set("auto_map")) config.refuse_key("auto_map", "custom code is not supported");
  if (config.is_set("quantization_config")) {
    config.refuse_key("quantization_config", "quantized models are not supported");
  }
  if (config.is_set("pruned_heads")) config.refuse_key("pruned_heads", "that is not supported");
  if (!read_bool(config, "is_causal", true))
    config.refuse_key("is_causal", "that is not supported");
  if (is_llama) return read_llama_config(config, dropout);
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
  source.sidecars = sidecars_in(folder);
  return source;
}

}  // namespace

JsonObject config_to_save(const ModelSource& source) {
  return source.config.with("architectures", Json::array({source.outline.class_name}));
}

Sidecars sidecars_in(const fs::path& folder) {
  Sidecars found;
  for (const auto& [name, is_tokenizer] : sidecars) {
    if (is_taken(folder / name)) found.emplace(name, MappedFile(folder / name).bytes());
  }
  return found;
}

bool is_sidecar(std::string_view name) {
  return std::ranges::count(sidecars, name, &Sidecar::name) > 0;
}

bool has_tokenizer(const Sidecars& files) {
  return std::ranges::any_of(sidecars, [&](const Sidecar& each) {
    return each.is_tokenizer && files.contains(std::string(each.name));
  });
}

fs::path find_model_folder(const std::string& name) {
  if (const auto snapshot = cached_snapshot(name)) return *snapshot;
  std::error_code ignored;
  if (!is_taken(fs::path(name) / "config.json") && is_taken(fs::path(name) / "model/config.json")) {
    refuse(name, "is a run's folder; its model is " + shown((fs::path(name) / "model").native()));
  }
  if (fs::is_directory(name, ignored)) return name;
  if (fs::exists(name, ignored)) {
    refuse(name, "is a file; --model takes the folder that holds config.json");
  }
  if (is_hub_name(name)) {
    refuse(name, "no such folder; if it is a model on Hugging Face, get it with `hf download " +
                     name + "`");
  }
  if (preset_config(name)) refuse(name, "is a preset, and has no folder and no tokenizer");
  refuse(name, "no such folder, and no such preset; the presets are " + preset_names());
}

ModelSource model_of_config(const std::string& config, std::optional<double> dropout) {
  return from_config(JsonObject::parse(config, "the run's config.json"), dropout);
}

ModelSource open_model(const std::string& name, std::optional<double> dropout) {
  const auto preset = preset_config(name);
  if (preset && !is_taken(fs::path(name) / "config.json")) {
    return from_config(JsonObject::parse(*preset, name), dropout);
  }
  return from_folder(find_model_folder(name), dropout);
}

}  // namespace stretto::detail::inline apps
