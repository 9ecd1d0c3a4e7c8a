#include "stretto/training/models/save.hpp"

#include <string>
#include <vector>

#include <fmt/format.h>
#include <torch/types.h>

namespace stretto::detail {
namespace {

/// One dtype, as LibTorch, safetensors and config.json each spell it.
struct Spellings {
  at::ScalarType torch;
  std::string safetensors;
  std::string config;
};

Spellings spellings_of(Precision precision) {
  if (precision == Precision::bf16) return {at::kBFloat16, "BF16", "bfloat16"};
  if (precision == Precision::fp16) return {at::kHalf, "F16", "float16"};
  return {at::kFloat, "F32", "float32"};
}

std::string config_text(const ModelSource& source, const Spellings& dtype) {
  JsonObject config =
      source.config.with("dtype", json_string(dtype.config))
          .with("architectures", fmt::format("[{}]", json_string(source.outline.class_name)));
  // The name that older versions of transformers read.
  if (config.contains("torch_dtype"))
    config = config.with("torch_dtype", json_string(dtype.config));
  return config.dump();
}

}  // namespace

void save_model(const World& world, Engine& engine, const ModelSource& source, Precision precision,
                const std::filesystem::path& folder) {
  const std::vector<ParameterInfo> parameters = engine.parameters();
  if (world.rank() != 0) {
    for (const ParameterInfo& parameter : parameters) engine.get_parameter(parameter.name);
    return;
  }

  const Spellings dtype = spellings_of(precision);
  std::vector<TensorLayout> layouts;
  layouts.reserve(parameters.size());
  for (const auto& [name, shape] : parameters) layouts.push_back({name, dtype.safetensors, shape});

  StagedFolder staged(folder);
  SafetensorsWriter writer(staged.path() / "model.safetensors", layouts);
  for (const ParameterInfo& parameter : parameters) {
    const at::Tensor value = engine.get_parameter(parameter.name).to(dtype.torch).contiguous();
    writer.append({static_cast<const char*>(value.const_data_ptr()), value.nbytes()});
  }
  writer.finish();
  write_file(staged.path() / "config.json", config_text(source, dtype));
  for (const std::filesystem::path& companion : source.companions) {
    // The source folder may have gone during a long run, which must not cost the weights.
    if (!is_taken(companion)) continue;
    write_file(staged.path() / companion.filename(), MappedFile(companion).bytes());
  }
  staged.publish();
}

}  // namespace stretto::detail
