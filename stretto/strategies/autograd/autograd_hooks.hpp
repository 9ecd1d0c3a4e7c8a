// Turns what the user's model does into Ops: it is told of each unit's forward, and hooks
// autograd to hear of backward, whoever starts it. Gradients go to the engine, not to `grad`.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <unordered_map>

#include "stretto/strategies/ordering/backward_order.hpp"
#include "stretto/strategies/ordering/sharded_model.hpp"
#include "stretto/strategies/tensor_parallel/sequence_check.hpp"
#include "stretto/tensors/torch_internals.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline strategies {

/// What a backward pass has left for later, in order: adding to gradients, and reducing them.
using DeferredWeightGrad = std::vector<std::function<void()>>;

struct PassOptions {
  /// This rank makes no further pass over these parameters in this step.
  bool is_last = true;
  /// If set, the pass computes only what its inputs' gradients need, and leaves the rest here.
  DeferredWeightGrad* deferred = nullptr;
};

/// Hooks hold it weakly, so a graph may outlive the engine.
class AutogradHooks final : public UnitHost, public std::enable_shared_from_this<AutogradHooks> {
 public:
  explicit AutogradHooks(ShardedModel& model);
  void attach();
  /// Throws if a living engine has this parameter.
  static void expect_unclaimed(const std::string& name, const at::Tensor& parameter);

  void call(Index unit, bool is_training, const std::function<TensorSlots(bool)>& body) override;
  void run_forward(const std::function<void()>& forward, std::optional<Replay> replay) override;
  at::Tensor sum(Index stats_module, const at::Tensor& values) override;
  const World& tensor_ranks() const override { return context_.mesh.tensor; }
  bool splits_sequence() const override;
  void check_sequence(const at::Tensor& input) override { sequence_check_.on_input(*this, input); }
  double loss_scale() const override { return model_.optimizer_step().loss_scale(); }
  bool take_gradient(const at::Tensor& weight, GradientWriter write) override;

  /// Throws unless it is a loss, and with `trains` one that has a gradient.
  static void check_loss(const at::Tensor& loss_sum, std::int64_t count, bool trains);
  void backward(const at::Tensor& loss_sum, std::int64_t count, const PassOptions& options);
  /// From a stage's outputs. Some outputs and gradients may be undefined.
  void backward(const Tensors& outputs, const Tensors& gradients, const PassOptions& options);
  static void catch_up(DeferredWeightGrad work);
  /// While it is set, no pass counts as the step's last, whoever starts it. Returns what it was.
  bool expect_more(bool are_more_to_come) {
    return std::exchange(are_more_to_come_, are_more_to_come);
  }
  /// Which microbatch of the step's global batch comes next. Each backward pass ops it on by the
  /// number of ranks.
  void start_microbatch(std::int64_t index);
  /// All stages of a pipeline call it once they have run.
  void conclude_sequence_check() {
    if (splits_sequence()) sequence_check_.conclude();
  }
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
  struct Pass {
    std::vector<BackwardOp> script;
    Index next = 0;
    /// By unit: calls entered and not yet left.
    std::vector<int> entered;
    /// By flat: the parameters in the graph whose gradient has not come, or -1 once reduced.
    std::vector<int> awaited;
    std::vector<TimePoint> began;
    std::vector<ProfiledRange> ranges;
  };

  bool trains(Index unit) const { return context_.table.units[unit].trains; }
  bool has_stats_modules() const { return !model_.scan().stats_modules.empty(); }
  /// The op at that place in the pass's order if it is a ReduceGrad, or else null.
  const ops::ReduceGrad* reduce_at(Index place) const;
  bool reduces() const;
  void track(const std::shared_ptr<TrackedCall>& tracked, const TensorSlots& outputs,
             std::uint64_t first_node);
  void make_pass(const Tensors& roots, const Tensors& gradients, const PassOptions& options,
                 bool adds);
  void now_or_later(std::function<void()> work);
  void add_gradient(Index index, std::function<void(Gradients&)> add);
  void begin_pass(const GraphNode* first_node, const TrackedCall* first_call = nullptr);
  /// Backward has come to this call: to the node of one of its outputs, or to a tensor it saved.
  void reach(const TrackedCall& call, const GraphNode* node);
  void on_gradient(Index index, const at::Tensor& gradient);
  void play_next();
  void end_pass();
  void record_span(const char* phase, Index unit, TimePoint began) const;

  ShardedModel& model_;
  const EngineContext& context_;
  // Autograd would drop these, and their hooks, between passes.
  std::vector<Accumulator> accumulators_;
  std::unordered_map<const void*, Index> parameter_of_handle_;
  const at::Tensor anchor_;

  std::list<std::weak_ptr<TrackedCall>> calls_;
  /// The innermost, while its forward builds a graph.
  std::shared_ptr<TrackedCall> running_;
  std::uint64_t clock_ = 0;
  int depth_ = 0;
  std::optional<Pass> pass_;
  /// Set while a pass runs that the engine started.
  std::optional<PassOptions> own_pass_;
  bool adds_ = true;
  bool are_more_to_come_ = false;
  SequenceCheck sequence_check_{context_.mesh};

  std::int64_t microbatch_;
  std::map<std::pair<Index, Phase>, std::uint64_t> calls_in_microbatch_;
};

}  // namespace stretto::detail::inline strategies
