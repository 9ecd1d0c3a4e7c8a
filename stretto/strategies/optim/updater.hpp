// An optimizer, on this rank's pieces of the master weights. A parameter that no rank used keeps
// its value, its state and its count of steps, as it would in one process.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "stretto/strategies/model/parameter_table.hpp"

namespace stretto::detail::inline strategies {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// One update. All but the gradients is the same on every data rank.
struct Update {
  /// By flat: this rank's range of the sum, which may be overwritten. Undefined if there is none.
  std::vector<at::Tensor> gradients;
  double divisor = 1;
  /// By parameter.
  std::vector<bool> used;
  double lr = 0;
  /// To be called for each flat that has a gradient, in order, as soon as it is updated.
  std::function<void(Index flat)> on_updated;
};

class Updater {
 public:
  virtual ~Updater() = default;

  /// Every rank of the engine calls it at the same point.
  virtual void update(const Update& update) = 0;

  /// The learning rate that the program's optimizer has now, if the engine was given none.
  virtual std::optional<double> own_lr() const { return std::nullopt; }

  /// The optimizer's own tensors, under PyTorch's names. Those of one dimension go with this rank's
  /// piece, and those of none with the whole parameter. A load writes to them.
  virtual NamedTensors state_of(Index parameter) = 0;
  virtual std::int64_t steps_of(Index parameter) const = 0;
  /// A load calls it after it has filled the state.
  virtual void set_steps(Index parameter, std::int64_t steps) = 0;
};

}  // namespace stretto::detail::inline strategies
