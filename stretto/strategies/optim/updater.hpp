// An optimizer, on this rank's pieces of the master weights. A parameter that no rank used keeps
// its value, its state and its count of steps, as it would in one process.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "stretto/strategies/sharding/settled_gradients.hpp"

namespace stretto::detail::inline strategies {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// One update. All but the gradients is the same on every data rank.
struct Update {
  /// They may be overwritten.
  SettledGradients& gradients;
  std::size_t optimizer = 0;
  double lr = 0;
  /// To be called for each flat that may have changed, in order, as soon as it is updated.
  std::function<void(Index flat)> on_updated;
};

class Updater {
 public:
  virtual ~Updater() = default;

  /// Every rank of the engine calls it at the same point.
  virtual void update(const Update& update) = 0;

  /// The learning rate that the program's optimizer has now, if the engine was given none.
  virtual std::optional<double> own_lr() const { return std::nullopt; }

  /// Whether its state takes no memory until the first update.
  virtual bool makes_state_late() const { return true; }

  /// With several optimizers, the parameters that only others than this one step.
  virtual std::vector<Index> left_to_others(std::size_t /*optimizer*/) const { return {}; }

  /// A load calls it first, for each tensor of the optimizer's in the checkpoint.
  virtual void expect_state(Index /*parameter*/, const std::string& /*role*/,
                            at::ScalarType /*type*/, bool /*is_sliced*/) {}
  /// The optimizer's own tensors, under PyTorch's names. Those of one dimension go with this rank's
  /// piece, and those of none with the whole parameter. A load writes to them.
  virtual NamedTensors state_of(Index parameter) = 0;
  virtual std::int64_t steps_of(Index parameter) const = 0;
  /// A load calls it after it has filled the state.
  virtual void set_steps(Index parameter, std::int64_t steps) = 0;
};

}  // namespace stretto::detail::inline strategies
