// The model that --model names: a Hugging Face folder or a preset, checked but not yet built.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "apps/models/gpt2_config.hpp"
#include "apps/models/llama_config.hpp"
#include "apps/models/outline.hpp"
#include "stretto/training/formats/json.hpp"
#include "stretto/training/formats/safetensors.hpp"

namespace stretto::detail::inline apps {

/// Each has an outline_of() and a blueprint_of().
using Architecture = std::variant<Gpt2Config, LlamaConfig>;

/// The files of a tokenizer and the like, which a trained model keeps: their bytes, by name.
using Sidecars = std::map<std::string, std::string>;

struct ModelSource {
  /// Nothing for a preset.
  std::optional<std::filesystem::path> folder;
  JsonObject config;
  Architecture architecture;
  ModelOutline outline;
  /// Empty if the model starts from the seed.
  StoredTensors weights;
  Sidecars sidecars;
};

/// A folder with a config.json wins over a preset of the same name. `dropout` overrides every rate
/// of the architecture, and leaves `config` as it was. Throws a UsageError.
ModelSource open_model(const std::string& name, std::optional<double> dropout);
/// A model without weights, from the text of its config.
ModelSource model_of_config(const std::string& config, std::optional<double> dropout);
/// The folder of that name, or else of a model that Hugging Face's clients have downloaded under
/// it. Throws a UsageError.
std::filesystem::path find_model_folder(const std::string& name);

/// Its config, naming the class that loads the trained weights.
JsonObject config_to_save(const ModelSource& source);
/// Reads the folder's sidecar files. Throws a UsageError if one cannot be read.
Sidecars sidecars_in(const std::filesystem::path& folder);
bool is_sidecar(std::string_view name);
bool has_tokenizer(const Sidecars& files);

}  // namespace stretto::detail::inline apps
