// Trains one model on the ranks of a World. The layout never changes the maths: every setting of
// `sharding` and every number of ranks gives the updates of one process.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stretto/strategies/blueprint.hpp"
#include "stretto/strategies/optimizers.hpp"
#include "stretto/strategies/sharding_mode.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto {

struct EngineOptions {
  Sharding sharding = Sharding::fsdp;
  /// The greatest global norm of the gradient. 0 does not clip.
  double clip = 0;
  std::vector<ParameterGroup> groups;
  /// Without one, the rate is constant.
  Schedule schedule;
  /// Decides a blueprint's initial weights, and the random numbers drawn inside units.
  std::optional<std::uint64_t> seed;
  /// Off, every transfer is waited for where it starts. The results are the same, bit for bit.
  bool overlap = true;
};

/// A loss summed over `count` items, such as tokens or samples. Every item of a step weighs the
/// same, whichever rank and microbatch holds it.
struct Loss {
  at::Tensor sum;
  std::int64_t count = 0;
};

struct Microbatch {
  Tensors inputs;
  Tensors targets;
};

/// The microbatches of a global batch, described alike on every rank. A rank loads only those that
/// are dealt to it.
struct Microbatches {
  std::int64_t count = 0;
  std::function<Microbatch(std::int64_t index)> load;
};

using LossFunction = std::function<Loss(const Tensors& outputs, const Tensors& targets)>;

/// The same on every rank, but for `wait_seconds`.
struct StepResult {
  /// From 1.
  std::int64_t step = 0;
  /// The mean over all ranks' items.
  double loss = 0;
  std::int64_t count = 0;
  /// Before clipping.
  double grad_norm = 0;
  double lr = 0;
  /// The gradient was not finite, so no rank changed anything.
  bool skipped = false;
  /// How long this rank's thread waited for communication since the last step.
  double wait_seconds = 0;
};

/// One thread drives an engine. Unless noted, every rank makes each call.
class Engine {
 public:
  Engine(const World& world, const Blueprint& model, const Optimizer& optimizer,
         const EngineOptions& options = {});
  ~Engine();
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;

  /// Runs forward and backward over a global batch of a blueprint's model, adding to the gradient.
  /// Microbatch k goes to rank k modulo the World's size.
  void run(const Microbatches& microbatches, const LossFunction& loss);

  /// Divides the gradient by the global count, clips it, and updates the parameters.
  StepResult step();

  /// The mean loss of a blueprint's model, in evaluation mode and without gradients.
  double evaluate(const Microbatches& microbatches, const LossFunction& loss);

  /// Passes inputs through a blueprint's blocks. Ranks that call it less often than others call
  /// finish() or step() next.
  Tensors forward(const Tensors& inputs);

  /// Says that this rank is out of work, and serves the others until they are too. The engine may
  /// be used again afterwards.
  void finish();

  /// The model, for train() and eval(). This rank alone may call it.
  torch::nn::Module& module();
  /// Every parameter in the model's order, a tied one once. This rank alone may call it.
  std::vector<ParameterInfo> parameters() const;
  /// A copy of a whole parameter, in full precision, on the CPU.
  at::Tensor get_parameter(const std::string& name);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto
