// Turns what the user's model does into Ops. Each unit tells it of its forward, and hooks on the
// graph tell it of backward, whoever starts that.
//
// A parameter's gradient goes to on_gradient(), and from there into the engine's buffers, not to
// `grad`. Once a flat parameter's gradient is complete, run_next_op() has it reduced: see
// Gradients::reduce in sharding/gradients.cpp.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <unordered_map>

#include "stretto/strategies/ordering/backward_order.hpp"
#include "stretto/strategies/ordering/sharded_model.hpp"
#include "stretto/strategies/tensor_parallel/sequence_check.hpp"
#include "stretto/tensors/memory/memory_use.hpp"
#include "stretto/tensors/torch_internals.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline strategies {

/// The work that a zero-bubble backward pass has deferred, in order: adding to the weights'
/// gradients, and reducing them.
using DeferredWeightGrad = std::vector<std::function<void()>>;

struct PassOptions {
  /// This rank makes no further pass over these parameters in this step.
  bool is_last = true;
  /// If set, the pass computes only what its inputs' gradients need, and leaves the rest here.
  DeferredWeightGrad* deferred = nullptr;
};

/// Hooks hold it weakly, so a graph may outlive the engine.
class AutogradHooks final : public EngineInterface,
                            public std::enable_shared_from_this<AutogradHooks> {
 public:
  explicit AutogradHooks(ShardedModel& model);
  ~AutogradHooks() override;
  void attach();
  /// Throws if the parameter belongs to an engine that still exists.
  static void expect_no_engine(const std::string& name, const at::Tensor& parameter);

  void call(Index unit, bool is_training, const std::function<TensorSlots(bool)>& body) override;
  void prepare_second_call(Index unit) override;
  void run_again(Index unit, const std::function<void()>& forward) override;
  void run_forward(const std::function<void()>& forward, std::optional<Replay> replay) override;
  at::Tensor sum(Index stats_module, const at::Tensor& values) override;
  const World& tensor_ranks() const override { return context_.mesh.tensor; }
  bool splits_sequence() const override;
  void check_sequence(const at::Tensor& input) override { sequence_check_.on_input(*this, input); }
  double loss_scale() const override { return model_.optimizer_step().loss_scale(); }
  bool take_gradient(const at::Tensor& weight, GradientWriter write) override;

  /// Throws unless `loss_sum` is one number and, with `trains`, has a gradient.
  static void check_loss(const at::Tensor& loss_sum, std::int64_t count, bool trains);
  void backward(const at::Tensor& loss_sum, std::int64_t count, const PassOptions& options);
  /// Runs backward from a pipeline stage's outputs. Some outputs and gradients may be undefined.
  void backward(const Tensors& outputs, const Tensors& gradients, const PassOptions& options);
  static void run_deferred(DeferredWeightGrad work);
  /// Implements no_sync(): while it is set, no pass counts as the step's last, whoever starts it.
  /// Returns the old setting.
  bool expect_more(bool are_more_to_come) {
    return std::exchange(are_more_to_come_, are_more_to_come);
  }
  /// While it is set, a unit that is called without gradients stays whole.
  void keep_fetched(bool keeps);
  /// Says which microbatch of the step's global batch comes next, which seeds its random numbers.
  /// Each backward pass advances it by the number of data ranks.
  void start_microbatch(std::int64_t index);
  /// Runs a forward of the whole model, in which random numbers follow the step and microbatch.
  void draw_by_microbatch(std::uint64_t seed, const std::function<void()>& forward);
  /// All stages of a pipeline call it once they have run.
  void conclude_sequence_check() {
    if (splits_sequence()) sequence_check_.conclude();
  }
  bool is_idle() const { return depth_ == 0 && !pass_; }
  /// Throws if a unit or a backward pass is running, or one has failed halfway.
  void expect_idle(const char* call) const;

 private:
  struct TrackedCall;
  class OutputHook;
  class ParameterHook;
  struct Accumulator {
    std::shared_ptr<GraphNode> node;
    Index flat;
  };
  /// The backward pass that is running. `next` is the first op of `order` that has not run.
  struct Pass {
    std::vector<BackwardOp> order;
    Index next = 0;
    /// By flat parameter: how many of its gradients are still to come, or -1 once it is reduced.
    std::vector<int> awaited;
    /// For reproducible sums: the flats that the end of the pass reduces, unless an op does.
    std::set<Index> late;
    std::vector<TimePoint> began;
    std::vector<ProfiledRange> ranges;
    std::unique_ptr<PooledAllocations> pooled;
  };

  bool trains(Index unit) const { return context_.table.units[unit].trains; }
  bool has_stats_modules() const { return !model_.scan().stats_modules.empty(); }
  /// Null where the program chooses the allocator.
  std::unique_ptr<PooledAllocations> pool_allocations();
  /// The op at that place in the pass's order if it is a ReduceGrad, or else null.
  const ops::ReduceGrad* reduce_at(Index place) const;
  /// Whether this pass communicates. One that only accumulates does not.
  bool reduces() const;
  void track(const std::shared_ptr<TrackedCall>& tracked, const TensorSlots& outputs,
             std::uint64_t first_node);
  void run_pass(const Tensors& roots, const Tensors& gradients, const PassOptions& options,
                bool adds);
  void run_or_defer(std::function<void()> work);
  void add_gradient(std::function<void(Gradients&)> add);
  void begin_pass(const GraphNode* first_node, const TrackedCall* first_call = nullptr);
  /// Runs the ops up to this call, since backward has come to it: to the node of one of its
  /// outputs, or to a tensor that it saved.
  void on_call_reached(const TrackedCall& call, const GraphNode* node);
  void on_gradient(Index index, const at::Tensor& gradient);
  void run_next_op();
  void end_pass();
  void record_span(const char* phase, Index unit, TimePoint began) const;

  ShardedModel& model_;
  const EngineContext& context_;
  // Without an owner, autograd would drop these nodes and their hooks between passes.
  std::vector<Accumulator> accumulators_;
  std::unordered_map<const void*, Index> parameter_of_handle_;
  /// A zero that requires a gradient. Adding it gives an output a node to hook.
  const at::Tensor anchor_;

  std::list<std::weak_ptr<TrackedCall>> calls_;
  /// The innermost call, while its forward builds a graph.
  std::shared_ptr<TrackedCall> running_;
  std::uint64_t clock_ = 0;
  int depth_ = 0;
  std::optional<Pass> pass_;
  /// Set while a pass runs that the engine started.
  std::optional<PassOptions> own_pass_;
  /// False during a pass over a loss with a count of 0, whose gradients are dropped.
  bool adds_ = true;
  bool are_more_to_come_ = false;
  bool keeps_fetched_ = false;
  bool has_pooled_ = false;
  SequenceCheck sequence_check_{context_.mesh};

  std::int64_t microbatch_;
  std::map<std::pair<Index, Phase>, std::uint64_t> calls_in_microbatch_;
};

}  // namespace stretto::detail::inline strategies
