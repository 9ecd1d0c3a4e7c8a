// Has a torch.optim optimizer make an engine's updates. Parameters are numbered as in shards_of().
#pragma once

#include <optional>
#include <tuple>

#include "stretto/strategies/ordering/sharded_model.hpp"

namespace stretto::python {

/// A parameter's name, this rank's piece of its master, and where in it that piece begins. A frozen
/// one has no piece.
using Shard = std::tuple<std::string, std::optional<at::Tensor>, std::int64_t>;

std::vector<Shard> shards_of(detail::ShardedModel& model);

class PythonUpdater final : public detail::Updater {
 public:
  struct Calls {
    /// A parameter that no rank used has no gradient.
    std::function<void(const std::vector<std::optional<at::Tensor>>& gradients)> step;
    std::function<detail::NamedTensors(detail::Index)> state_of;
    std::function<std::int64_t(detail::Index)> steps_of;
    std::function<void(detail::Index, std::int64_t)> set_steps;
  };

  PythonUpdater(const detail::ParameterTable& table, Calls calls)
      : table_(table), calls_(std::move(calls)) {}

  void update(const detail::Update& update) override;
  detail::NamedTensors state_of(detail::Index parameter) override;
  std::int64_t steps_of(detail::Index parameter) const override;
  void set_steps(detail::Index parameter, std::int64_t steps) override;

 private:
  const detail::ParameterTable& table_;
  const Calls calls_;
};

}  // namespace stretto::python
