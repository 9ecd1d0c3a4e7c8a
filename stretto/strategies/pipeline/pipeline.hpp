// Runs a blueprint's model over a global batch, by computing the tasks that the stage actor hands
// out. Without pipeline ranks that is a pipeline of one stage.
#pragma once

#include <map>
#include <optional>

#include "stretto/strategies/autograd/autograd_hooks.hpp"
#include "stretto/strategies/dealing/dealer.hpp"
#include "stretto/strategies/pipeline/block_sequence.hpp"
#include "stretto/strategies/pipeline/p2p_channel.hpp"
#include "stretto/strategies/pipeline/timetable.hpp"

namespace stretto::detail::inline strategies {

class Pipeline {
 public:
  Pipeline(ShardedModel& model, AutogradHooks& hooks, Dealer& dealer, BlockSequence& blocks);

  /// `dealt` is the number of microbatches that this step has had before.
  void run(const Microbatches& microbatches, const LossFunction& loss, std::int64_t dealt);
  double evaluate(const Microbatches& microbatches, const LossFunction& loss);
  Tensors forward(const Tensors& inputs);

 private:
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
    std::shared_ptr<const StagePlan> plan;
    /// In evaluation, the sums of the loss and the count.
    at::Tensor totals;
    std::map<std::pair<int, std::int64_t>, MicrobatchState> in_flight;
  };

  using Output = P2pChannel::Output;

  std::shared_ptr<const StagePlan> plan_for(std::int64_t rounds, bool trains);
  void run_schedule(ScheduleRun& schedule_run, const char* call);
  /// Forward and backward through the only stage.
  void run_whole(const ScheduleRun& schedule_run, std::int64_t index);
  /// Runs the last stage, and the loss.
  Loss score(const ScheduleRun& schedule_run, int stage, Microbatch microbatch);
  Output run_task(ScheduleRun& schedule_run, const Task& task, Tensors input);
  Output run_forward(ScheduleRun& schedule_run, const Task& task, Tensors input);
  Output run_backward(ScheduleRun& schedule_run, const Task& task, const Tensors& input);
  bool has_peers() const { return context_.mesh.pipeline.size() > 1; }

  ShardedModel& model_;
  const EngineContext& context_;
  AutogradHooks& hooks_;
  Dealer& dealer_;
  BlockSequence& blocks_;
  P2pChannel p2p_channel_;
  // The latest plan for evaluation, and the latest for training.
  std::array<std::shared_ptr<const StagePlan>, 2> plans_;
};

}  // namespace stretto::detail::inline strategies
