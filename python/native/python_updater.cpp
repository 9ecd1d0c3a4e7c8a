#include "python/native/python_updater.hpp"

namespace stretto::python {

using detail::Index;

std::vector<Shard> shards_of(detail::ShardedModel& model) {
  const detail::ParameterTable& table = model.table();
  std::vector<Shard> shards;
  for (const detail::Parameter& parameter : table.parameters) {
    const detail::Piece piece = table.piece(parameter);
    std::optional<at::Tensor> values;
    if (table.flats[parameter.flat].trainable) {
      values = piece.in_shard.of(model.weights().master(parameter.flat)).variable_data();
    }
    shards.emplace_back(parameter.info.name, values, piece.in_parameter.begin);
  }
  return shards;
}

// An empty piece is stepped too, so that every rank has the optimizer's counters.
void PythonUpdater::update(const detail::Update& update) {
  std::vector<std::optional<at::Tensor>> gradients(table_.parameters.size());
  for (Index flat = 0; flat < table_.flats.size(); ++flat) {
    const at::Tensor& sum = update.gradients[flat];
    if (!sum.defined()) continue;
    if (update.divisor != 1) sum.div_(update.divisor);
    for (const Index index : table_.flats[flat].parameters) {
      if (!update.used[index]) continue;
      gradients[index] = table_.piece(table_.parameters[index]).in_shard.of(sum);
    }
  }
  calls_.step(gradients);
  for (Index flat = 0; flat < table_.flats.size(); ++flat) {
    if (update.gradients[flat].defined()) update.on_updated(flat);
  }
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
