// A Blueprint's model. Each block is built, initialised and sharded before the next is built, so
// a rank holds at most one whole block beside its shards.
#pragma once

#include <deque>

#include "stretto/strategies/blueprint.hpp"
#include "stretto/strategies/sharded_model.hpp"

namespace stretto::detail {

class BlockSequence : public torch::nn::Module {
 public:
  BlockSequence(const Blueprint& blueprint, ShardedModel& model);

  /// Moves the inputs to the device, and floating ones to the compute type.
  Tensors forward(Tensors values);

 private:
  struct Stage {
    std::shared_ptr<Block> block;
    UnitBase unit;
  };

  void build(const Blueprint& blueprint, const BlockFactory& factory, ShardedModel& model);

  const Context& context_;
  std::deque<Stage> stages_;
};

}  // namespace stretto::detail
