#include "apps/models/weights.hpp"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/training/formats/json.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

StoredTensors read_shards(const fs::path& index_file) {
  const JsonObject index = JsonObject::read(index_file);
  const auto places = index.object("weight_map");
  if (!places) index.refuse_key("weight_map", "it must say which file holds each tensor");
  std::map<std::string, StoredTensors> shards;
  StoredTensors tensors;
  for (const std::string& name : places->keys()) {
    const std::string file = places->string(name).value_or("");
    if (file.empty() || file.find('/') != file.npos) {
      places->refuse_key(name, "it must name a file in the same folder");
    }
    if (!shards.contains(file)) shards[file] = read_safetensors(index_file.parent_path() / file);
    auto tensor = shards[file].extract(name);
    if (!tensor) places->refuse_key(name, "that file has no such tensor");
    tensors.insert(std::move(tensor));
  }
  return tensors;
}

/// Starting from random weights beside the user's trained ones would be a silent mistake.
void refuse_other_weights(const fs::path& folder) {
  const std::set<fs::path> formats = {".safetensors", ".pt",   ".pth",  ".ckpt",
                                      ".h5",          ".onnx", ".gguf", ".msgpack"};
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (formats.contains(file.extension()) ||
        file.filename().native().starts_with("pytorch_model")) {
      refuse(file,
             "weights are read only from model.safetensors or the files that "
             "model.safetensors.index.json names; convert them with save_pretrained, or move "
             "them away to start from random weights");
    }
  }
}

/// Removes the tensor from `stored`, under either spelling of its name.
std::optional<StoredTensor> take(StoredTensors& stored, const std::string& name,
                                 const ModelOutline& outline) {
  auto found = stored.extract(name);
  if (!found && name.starts_with(outline.base_prefix)) {
    found = stored.extract(name.substr(outline.base_prefix.size()));
  }
  if (!found) return std::nullopt;
  return std::move(found.mapped());
}

/// A file may hold a tied weight under any of its names, or under several.
std::optional<StoredTensor> take_tied(StoredTensors& stored, const std::string& name,
                                      const ModelOutline& outline) {
  std::optional<StoredTensor> tensor = take(stored, name, outline);
  for (const auto& [alias, original] : outline.ties) {
    auto copy = original == name ? take(stored, alias, outline) : std::nullopt;
    if (!copy) continue;
    if (tensor && tensor->bytes != copy->bytes) {
      refuse(copy->path, fmt::format("{} differs from {}, to which config.json ties it; set "
                                     "\"tie_word_embeddings\" to false",
                                     alias, name));
    }
    copy->file.release_pages();
    if (!tensor) tensor = std::move(copy);
  }
  return tensor;
}

void check_layout(const StoredTensor& tensor, const ParameterInfo& parameter) {
  const auto& [name, dtype, shape] = tensor.layout;
  if (shape != parameter.shape) {
    refuse(tensor.path, fmt::format("{} has shape {}, and config.json calls for {}", name, shape,
                                    parameter.shape));
  }
  if (dtype != "F32" && dtype != "F16" && dtype != "BF16") {
    refuse(tensor.path, fmt::format("{} is {}, and weights must be F32, F16 or BF16", name, dtype));
  }
}

StoredTensors match(StoredTensors stored, const ModelOutline& outline, const fs::path& origin) {
  StoredTensors weights;
  for (const ParameterInfo& parameter : outline.parameters()) {
    auto tensor = take_tied(stored, parameter.name, outline);
    if (!tensor)
      refuse(origin, fmt::format("lacks {}, which config.json calls for", parameter.name));
    check_layout(*tensor, parameter);
    weights.emplace(parameter.name, std::move(*tensor));
  }
  for (const StoredTensor& tensor : std::views::values(stored)) {
    const std::string& name = tensor.layout.name;
    const auto ends_name = [&](const std::string& suffix) { return name.ends_with(suffix); };
    if (std::ranges::none_of(outline.obsolete_suffixes, ends_name)) {
      refuse(tensor.path, fmt::format("holds {}, for which config.json has no place", shown(name)));
    }
  }
  return weights;
}

}  // namespace

StoredTensors find_weights(const fs::path& folder, const ModelOutline& outline) {
  const fs::path single = folder / "model.safetensors";
  if (is_taken(single)) return match(read_safetensors(single), outline, single);
  const fs::path index = folder / "model.safetensors.index.json";
  if (is_taken(index)) return match(read_shards(index), outline, index);
  refuse_other_weights(folder);
  return {};
}

}  // namespace stretto::detail::inline apps
