// This rank's stages of a Blueprint's model. Each block is built, initialised and sharded before
// the next is built, so a rank holds at most one whole block beside its shards.
#pragma once

#include <deque>
#include <optional>
#include <span>

#include "stretto/strategies/blueprint.hpp"
#include "stretto/strategies/ordering/sharded_model.hpp"

namespace stretto::detail::inline strategies {

class BlockSequence : public torch::nn::Module {
 public:
  BlockSequence(const Blueprint& blueprint, ShardedModel& model);

  /// The number of stages in the whole pipeline.
  int stages() const { return static_cast<int>(stages_.size()); }
  /// The first stage moves the inputs to the device, and floating ones to the compute type.
  /// `targets` are for the stage's last block.
  Tensors forward(int stage, Tensors values, const std::optional<Tensors>& targets = {});

 private:
  struct Member {
    std::shared_ptr<Block> block;
    UnitBase unit;
  };

  void build(const Blueprint& blueprint, std::uint64_t position, Member& member,
             ShardedModel& model);
  void initialise(const Blueprint& blueprint, std::span<Parameter> parameters) const;

  const EngineContext& context_;
  const bool converts_inputs_;
  // The stages of other ranks are empty.
  std::deque<std::deque<Member>> stages_;
};

}  // namespace stretto::detail::inline strategies
