// A model as a sequence of blocks that the engine builds one at a time, so that no rank ever holds
// the whole of it. Each block is a unit, so its parameters may be used only during its forward.
//
// Under zero1 and zero2, a block's updated weights arrive while the blocks before it run, unless
// Engine::module() has been called.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <torch/nn/module.h>

namespace stretto {

using Tensors = std::vector<at::Tensor>;

/// Takes the outputs of the block before it; the first takes a microbatch's inputs.
class Block : public torch::nn::Module {
 public:
  virtual Tensors forward(const Tensors& inputs) = 0;
  /// Engine::run and Engine::evaluate call this on the last block instead. A head can reduce its
  /// outputs to a loss here, where it has its parameters, and so never hold them whole.
  virtual Tensors forward_with_targets(const Tensors& inputs, const Tensors& /*targets*/) {
    return forward(inputs);
  }
};

struct BlockFactory {
  /// The prefix of its parameters' names: "h.0" makes "h.0.weight". It may be empty.
  std::string name;
  /// Builds the block on the CPU, with the global generator seeded by the block's position.
  std::function<std::shared_ptr<Block>()> make;
  /// Its running time relative to the other blocks, by which a pipeline's stages are balanced.
  double cost = 1;
};

/// Where a blueprint's initial weights come from.
enum class Initialisation {
  /// The first rank of each stage.
  first_rank,
  /// `initialise` gives the same on any rank, so the ranks of a stage share out the work.
  any_rank,
  /// They are zeros, and `initialise` is not called: for a model that is about to be restored.
  none,
};

struct Blueprint {
  std::vector<BlockFactory> blocks;
  /// Maps a parameter's name to that of an earlier one with which it shares its value.
  std::map<std::string, std::string> ties;
  /// If set, fills or loads each parameter in place once its block is built, with the global
  /// generator seeded by the parameter's name. Each comes once in the whole job, on one rank, and a
  /// tied weight by its first name.
  std::function<void(const std::string& name, at::Tensor value)> initialise;
  Initialisation initialisation = Initialisation::first_rank;
  /// Whether floating inputs are converted to a 16-bit engine's type before the first block.
  bool converts_inputs = true;
};

}  // namespace stretto
