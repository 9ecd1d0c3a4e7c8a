#include "apps/models/model_folder.hpp"

#include <cmath>
#include <cstring>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/support/json_text.hpp"
#include "stretto/transports/host/half_floats.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

template <class Half>
std::string narrowed(std::string bytes) {
  for (std::size_t index = 0; index < bytes.size() / sizeof(float); ++index) {
    float value = 0;
    std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
    const typename Half::Stored half = Half::narrow(value);
    if (std::isfinite(value) && !std::isfinite(Half::widen(half))) {
      throw FileError(fmt::format("a weight of {:g} is too large for --save-dtype", value), ERANGE);
    }
    std::memcpy(&bytes[index * sizeof half], &half, sizeof half);
  }
  bytes.resize(bytes.size() / 2);
  return bytes;
}

struct Format {
  /// As safetensors and config.json spell it.
  const char* dtype;
  const char* config;
  std::string (*from_fp32)(std::string);
};

Format format_of(Precision precision) {
  if (precision == Precision::bf16) return {"BF16", "bfloat16", narrowed<BFloat16>};
  if (precision == Precision::fp16) return {"F16", "float16", narrowed<Float16>};
  return {"F32", "float32", [](std::string bytes) { return bytes; }};
}

void write_in_place(const fs::path& file, const WeightSource& weights) {
  const Format format = format_of(weights.precision);
  std::vector<TensorLayout> written = weights.layouts;
  for (TensorLayout& layout : written) {
    if (layout.dtype == "F32") layout.dtype = format.dtype;
  }
  SafetensorsWriter writer(file, written);
  for (const TensorLayout& layout : weights.layouts) {
    writer.append(layout.dtype == "F32" ? format.from_fp32(weights.read(layout))
                                        : weights.read(layout));
  }
  writer.finish();
}

}  // namespace

void write_weights(const fs::path& file, const WeightSource& weights) {
  const StagedFolder staged(file);
  write_in_place(staged.path() / "weights", weights);
  if (is_taken(file)) refuse(file, "is there already");
  fs::rename(staged.path() / "weights", file);
}

void write_model_folder(const fs::path& folder, const WeightSource& weights, JsonObject config,
                        const Sidecars& sidecars) {
  StagedFolder staged(folder);
  write_in_place(staged.path() / "model.safetensors", weights);
  const Json dtype = format_of(weights.precision).config;
  config = config.with("dtype", dtype);
  // The name that older versions of transformers read.
  if (config.contains("torch_dtype")) config = config.with("torch_dtype", dtype);
  write_file(staged.path() / "config.json", config.dump());
  for (const auto& [name, bytes] : sidecars) write_file(staged.path() / name, bytes);
  staged.publish("model.safetensors");
}

}  // namespace stretto::detail::inline apps
