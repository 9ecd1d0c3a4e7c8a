// Trains one model on the ranks of a World. The layout never changes the maths: every mix of
// sharding, pipeline and tensor ranks gives the updates of one process.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "stretto/runtime/error.hpp"
#include "stretto/strategies/blueprint.hpp"
#include "stretto/strategies/engine_options.hpp"
#include "stretto/strategies/mesh.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto {

namespace detail::inline strategies {
struct EngineAccess;
}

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

/// Thrown on every rank by the step that finds that `memory_bytes` is too little. It says what
/// would do. The step has been taken, and the engine can go on with the least that it needs.
class OverBudget : public UsageError {
 public:
  using UsageError::UsageError;
};

/// The same on every rank, but for `wait_seconds`.
struct StepResult {
  /// From 1.
  std::int64_t step = 0;
  /// The mean over all ranks' items. NaN after a plain backward(), whose loss no engine sees.
  double loss = 0;
  std::int64_t count = 0;
  /// Before clipping.
  double grad_norm = 0;
  double lr = 0;
  /// The gradient was not finite, or the count was 0, so no rank changed a parameter.
  bool skipped = false;
  /// What the loss was multiplied by for backward: 1 unless the precision is fp16.
  double loss_scale = 1;
  /// How long this rank's thread waited for communication since the last step.
  double wait_seconds = 0;
};

/// Operators may use its parameters and their `grad()` as whole tensors: see docs/engine.md.
///
/// One thread drives an engine. Every rank makes the same calls, except that a rank may run fewer
/// microbatches than others before step(), and fewer steps before finish().
class Engine {
 public:
  /// Takes over the module's parameters, with the values that rank 0 has, and moves the module to
  /// the World's device. The module must outlive the engine.
  Engine(const World& world, torch::nn::Module& module, const Optimizer& optimizer,
         const EngineOptions& options = {});
  Engine(const World& world, const Blueprint& model, const Optimizer& optimizer,
         const EngineOptions& options = {});
  ~Engine();
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;

  /// Adds the gradient of a loss summed over `count` items. A plain `loss.backward()` on a mean
  /// works too: then each rank that ran one weighs the same.
  void backward(const at::Tensor& loss_sum, std::int64_t count);
  /// The same, for a microbatch that is not this rank's last of the step. Under ddp and zero1 it
  /// sends nothing, unless the model has a SyncBatchNorm.
  void accumulate(const at::Tensor& loss_sum, std::int64_t count);
  /// Drops the gradient gathered since the last step. step() does so itself.
  void zero_grad();

  /// Divides the gradient by the global count, clips it, and updates the parameters.
  StepResult step();
  /// Replaces the optimizer's `lr` from the next step on.
  void set_lr(double lr);

  /// Says that this rank is out of work, and serves the others, in every engine of this World,
  /// until they are too. The engine may be used again afterwards.
  void finish();

  /// Runs forward and backward over a global batch of a blueprint's model, adding to the gradient.
  /// Microbatch k goes to data rank k modulo their number, or with reproducible sums to any,
  /// perhaps twice. Only the first and last stage load it.
  void run(const Microbatches& microbatches, const LossFunction& loss);
  /// Whether run() is repeating a microbatch as a check. A loss that keeps totals then skips them.
  bool is_repeating() const;
  /// The mean loss of a blueprint's model, in evaluation mode and without gradients.
  double evaluate(const Microbatches& microbatches, const LossFunction& loss);
  /// Passes inputs through a blueprint's blocks. A pipeline takes the first stage's inputs, gives
  /// every stage the outputs, and keeps no graph.
  Tensors forward(const Tensors& inputs);

  /// A copy of a whole parameter or buffer, in full precision, on the CPU.
  at::Tensor get_parameter(const std::string& name);
  /// Gives a whole parameter or buffer the value that rank 0 passes.
  void set_parameter(const std::string& name, const at::Tensor& value);
  /// Fills the parameters and buffers of a module that no engine has, by name.
  void copy_to(torch::nn::Module& copy);

  // A rank may call these alone.

  const Mesh& mesh() const;
  /// In a pipeline it has only this rank's blocks.
  torch::nn::Module& module();
  /// Every parameter in the model's order, a tied one once.
  std::vector<ParameterInfo> parameters() const;
  /// The type that floating inputs must have.
  at::ScalarType dtype() const;

 private:
  friend struct detail::EngineAccess;
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto
