// Runs a blueprint's model over a global batch, by executing this rank's program. Without pipeline
// ranks that is a pipeline of one stage.
//
// With D data ranks, microbatch k belongs to round k / D on data rank k % D. All data ranks run the
// program for the same number of rounds. One that has no microbatch in the last round follows its
// peers through it (see ordering/uneven_join.hpp).
#pragma once

#include <map>
#include <optional>

#include "stretto/strategies/autograd/autograd_hooks.hpp"
#include "stretto/strategies/pipeline/block_sequence.hpp"
#include "stretto/strategies/pipeline/p2p_channel.hpp"
#include "stretto/strategies/pipeline/timetable.hpp"

namespace stretto::detail::inline strategies {

class Pipeline {
 public:
  Pipeline(ShardedModel& model, AutogradHooks& hooks, BlockSequence& blocks);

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
  struct MicrobatchState {
    Tensors inputs;
    Tensors outputs;
    std::int64_t count = 0;
    DeferredWeightGrad weight_gradients;
  };
  struct ScheduleRun {
    const Microbatches& microbatches;
    const LossFunction& loss;
    bool trains;
    std::int64_t dealt = 0;
    const Plan* plan = nullptr;
    /// In evaluation, the sums of the loss and the count.
    at::Tensor totals;
    std::map<std::pair<int, std::int64_t>, MicrobatchState> in_flight;
    /// Tensors to send and tensors received, by the task that consumes them.
    std::map<Task, Tensors> outbox;
    std::map<Task, P2pChannel::Arrival> inbox;
  };

  const Plan& plan_for(std::int64_t rounds, bool trains);
  void run_schedule(ScheduleRun& schedule_run, const char* call);
  void run_action(ScheduleRun& schedule_run, const StageAction& action);
  void run_forward(ScheduleRun& schedule_run, const Task& task);
  void run_backward(ScheduleRun& schedule_run, const Task& task);

  ShardedModel& model_;
  const EngineContext& context_;
  AutogradHooks& hooks_;
  BlockSequence& blocks_;
  std::optional<P2pChannel> p2p_channel_;
  // The latest plan for evaluation, and the latest for training.
  std::array<Plan, 2> plans_;
};

}  // namespace stretto::detail::inline strategies
