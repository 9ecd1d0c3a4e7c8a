#include "python/native/python_updater.hpp"

namespace stretto::python {

using detail::Index;

std::set<Index> flats_of(const detail::ParameterTable& table,
                         const std::vector<Index>& parameters) {
  std::set<Index> flats;
  for (const Index index : parameters) flats.insert(table.parameters.at(index).flat);
  return flats;
}

void PythonUpdater::update(const detail::Update& update) {
  for (const Index flat : flats_of(table_, calls_.step(update.optimizer))) update.on_updated(flat);
}

// It returns aliases that Python does not own, so that the thread that saves them needs no GIL.
detail::NamedTensors PythonUpdater::state_of(Index parameter) {
  detail::NamedTensors state = calls_.state_of(parameter);
  for (auto& [name, tensor] : state) tensor = tensor.variable_data();
  return state;
}

std::int64_t PythonUpdater::steps_of(Index parameter) const { return calls_.steps_of(parameter); }

void PythonUpdater::set_steps(Index parameter, std::int64_t steps) {
  calls_.set_steps(parameter, steps);
}

}  // namespace stretto::python
