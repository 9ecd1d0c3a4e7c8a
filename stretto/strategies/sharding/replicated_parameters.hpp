// Parameters that other ranks of the same data replica hold too: those that tensor ranks do not
// split, and those tied across stages. Their flats are sharded alike on all holders, and get the
// same gradient before each step, so the copies stay equal bit for bit.
#pragma once

#include <vector>

#include "stretto/strategies/sharding/gradients.hpp"
#include "stretto/strategies/sharding/parameter_index.hpp"
#include "stretto/strategies/sharding/weights.hpp"

namespace stretto::detail::inline strategies {

class ReplicatedParameters {
 public:
  struct Tie {
    Index parameter;
    Index flat;
    World holders;
  };

  ReplicatedParameters(const EngineContext& context, const ParameterIndex& parameter_index);

  /// Gives each tied parameter the value of its first holder.
  void broadcast_tied(Weights& weights) const;
  /// Combines the holders' gradients. Call it once a step, when the data ranks have reduced all.
  void combine_gradients(Gradients& gradients, std::vector<bool>& used);
  /// True on exactly one of the ranks in a data replica that hold the same range of the flat.
  bool is_first_copy(Index flat) const;

  const std::vector<Tie>& ties() const { return ties_; }

 private:
  void combine_unsplit(Gradients& gradients);
  void expect_agreement(Index flat, const at::Tensor& own, const at::Tensor& mean) const;

  const EngineContext& context_;
  // In the model's order.
  std::vector<Tie> ties_;
  bool has_combined_ = false;
};

}  // namespace stretto::detail::inline strategies
