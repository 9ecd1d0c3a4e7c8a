#include "stretto/training/models/save.hpp"

#include "stretto/training/models/model_folder.hpp"

namespace stretto::detail {

void save_model(const World& world, Engine& engine, const ModelSource& source, Precision precision,
                const std::filesystem::path& folder) {
  const std::vector<ParameterInfo> parameters = engine.parameters();
  if (world.rank() != 0) {
    for (const ParameterInfo& parameter : parameters) engine.get_parameter(parameter.name);
    return;
  }
  WeightSource weights{.precision = precision};
  for (const auto& [name, shape] : parameters) weights.layouts.push_back({name, "F32", shape});
  weights.read = [&](const TensorLayout& layout) {
    const at::Tensor value = engine.get_parameter(layout.name).to(at::kFloat).contiguous();
    return std::string(static_cast<const char*>(value.const_data_ptr()), value.nbytes());
  };
  write_model_folder(folder, weights, config_to_save(source), source.companions);
}

}  // namespace stretto::detail
