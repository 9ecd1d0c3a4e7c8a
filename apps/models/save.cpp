#include "apps/models/save.hpp"

#include "apps/models/model_folder.hpp"
#include "stretto/tensors/gather_values.hpp"

namespace stretto::detail::inline apps {

void save_model(const World& world, Engine& engine, const ModelSource& source, Precision precision,
                const std::filesystem::path& folder) {
  const std::vector<ParameterInfo> parameters = engine.parameters();
  std::size_t gathered = 0;
  WeightSource weights{.precision = precision};
  for (const auto& [name, shape] : parameters) weights.layouts.push_back({name, "F32", shape});
  weights.read = [&](const TensorLayout& layout) {
    const at::Tensor value = engine.get_parameter(layout.name).to(at::kFloat).contiguous();
    ++gathered;
    return std::string(static_cast<const char*>(value.const_data_ptr()), value.nbytes());
  };
  std::optional<std::pair<std::string, int>> problem;
  try {
    if (world.rank() == 0) {
      StagedFolder::remove_leftovers(folder);
      write_model_folder(folder, weights, config_to_save(source), source.sidecars);
    }
  } catch (const FileError& error) {
    problem = {error.what(), error.cause()};
  }
  while (gathered < parameters.size()) engine.get_parameter(parameters[gathered++].name);
  if (const auto first = gather_values(world, problem).front())
    throw FileError(first->first, first->second);
}

}  // namespace stretto::detail::inline apps
