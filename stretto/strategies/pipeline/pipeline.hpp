// Runs a blueprint's model over a global batch, by walking this rank's program. Without pipeline
// ranks that is a pipeline of one stage.
//
// Microbatch k belongs to round k / D on data rank k % D. All data ranks walk the program of the
// same number of rounds, and one that has no microbatch in the last follows the others there.
#pragma once

#include <map>
#include <optional>

#include "stretto/strategies/autograd/autograd_hooks.hpp"
#include "stretto/strategies/pipeline/block_sequence.hpp"
#include "stretto/strategies/pipeline/p2p_channel.hpp"
#include "stretto/strategies/pipeline/timetable.hpp"

namespace stretto::detail {

class Pipeline {
 public:
  Pipeline(ShardedModel& model, Passes& passes, BlockSequence& blocks);

  /// `dealt` is the number of microbatches that this step has had before.
  void run(const Microbatches& microbatches, const LossFunction& loss, std::int64_t dealt);
  double evaluate(const Microbatches& microbatches, const LossFunction& loss);
  Tensors forward(const Tensors& inputs);

 private:
  struct Plan {
    std::int64_t rounds = -1;
    TaskOrder order;
    StageProgram program;
  };
  /// What a stage keeps of a microbatch between its passes.
  struct Flight {
    Tensors inputs;
    Tensors outputs;
    std::int64_t count = 0;
    PutOff weight_gradients;
  };
  struct Walk {
    const Microbatches& microbatches;
    const LossFunction& loss;
    bool trains;
    std::int64_t dealt = 0;
    const Plan* plan = nullptr;
    /// Of evaluation: the loss and the count.
    at::Tensor totals;
    std::map<std::pair<int, std::int64_t>, Flight> flights;
    /// By the task that takes them.
    std::map<Task, Tensors> outbox;
    std::map<Task, Courier::Arrival> inbox;
  };

  const Plan& plan_for(std::int64_t rounds, bool trains);
  void take(Walk& walk, const char* call);
  void act(Walk& walk, const StageAction& action);
  void go_forward(Walk& walk, const Task& task);
  void go_backward(Walk& walk, const Task& task);

  ShardedModel& model_;
  const Context& context_;
  Passes& passes_;
  BlockSequence& blocks_;
  std::optional<Courier> courier_;
  // The latest for evaluation, and for training.
  std::array<Plan, 2> plans_;
};

}  // namespace stretto::detail
