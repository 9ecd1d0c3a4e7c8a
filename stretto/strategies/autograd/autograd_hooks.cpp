#include "stretto/strategies/autograd/autograd_hooks.hpp"

#include <set>

#include <ATen/ops/full_like.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include "stretto/runtime/loop/embedder.hpp"
#include "stretto/runtime/support/hash.hpp"
#include "stretto/strategies/activation_checkpointing/random.hpp"
#include "stretto/strategies/activation_checkpointing/recompute.hpp"

namespace stretto::detail::inline strategies {

using torch::autograd::variable_list;

/// A forward call of a unit that backward may reach. It lives as long as a node of its outputs
/// does, or a tensor that its graph has saved.
struct AutogradHooks::TrackedCall {
  /// Its times are set once its forward has returned.
  UnitCall call{};
  std::set<const GraphNode*> nodes;
};

class AutogradHooks::OutputHook final : public NodeHook {
 public:
  OutputHook(std::weak_ptr<AutogradHooks> hooks, std::shared_ptr<TrackedCall> call,
             const GraphNode* node)
      : hooks_(std::move(hooks)), call_(std::move(call)), node_(node) {}
  ~OutputHook() override { call_->nodes.erase(node_); }

  variable_list operator()(const variable_list& gradients) override {
    if (const auto hooks = hooks_.lock())
      under_autograd([&] { hooks->on_call_reached(*call_, node_); });
    return gradients;
  }

 private:
  std::weak_ptr<AutogradHooks> hooks_;
  std::shared_ptr<TrackedCall> call_;
  const GraphNode* node_;
};

class AutogradHooks::ParameterHook final : public NodeHook {
 public:
  ParameterHook(std::weak_ptr<AutogradHooks> hooks, Index index)
      : hooks_(std::move(hooks)), index_(index) {}

  bool is_live() const { return !hooks_.expired(); }

  variable_list operator()(const variable_list& gradients) override {
    const auto hooks = hooks_.lock();
    if (!hooks) return gradients;
    under_autograd([&] { hooks->on_gradient(index_, gradients.front()); });
    return {at::Tensor()};
  }

 private:
  std::weak_ptr<AutogradHooks> hooks_;
  Index index_;
};

AutogradHooks::AutogradHooks(ShardedModel& model)
    : model_(model),
      context_(model.context()),
      anchor_(at::zeros({}, context_.on_device(at::kFloat)).requires_grad_()),
      microbatch_(context_.data_groups.index) {}

AutogradHooks::~AutogradHooks() {
  if (has_pooled_) PooledAllocations::give_back();
}

void AutogradHooks::expect_no_engine(const std::string& name, const at::Tensor& parameter) {
  const auto is_of_an_engine = [](const NodeHook& hook) {
    const auto* own = dynamic_cast<const ParameterHook*>(&hook);
    return own && own->is_live();
  };
  if (has_accumulator_hook(parameter, is_of_an_engine)) {
    throw UsageError(fmt::format(
        "parameter {:?} already belongs to an engine: give each engine its own modules", name));
  }
}

void AutogradHooks::attach() {
  for (Index index = 0; index < context_.table.parameters.size(); ++index) {
    const Parameter& parameter = context_.table.parameters[index];
    if (!context_.table.flats[parameter.flat].trainable) continue;
    for (const at::Tensor& handle : parameter.handles) {
      parameter_of_handle_.emplace(identity_of(handle), index);
      accumulators_.push_back({grad_accumulator_of(handle), parameter.flat});
      add_node_hook(*accumulators_.back().node,
                    std::make_unique<ParameterHook>(weak_from_this(), index));
    }
  }
  for (const auto& [module, number] : model_.scan().attached)
    module->attach(weak_from_this(), number);
}

void AutogradHooks::expect_idle(const char* call) const {
  if (is_idle()) return;
  const bool is_running = depth_ > 0 || is_in_backward();
  throw UsageError(fmt::format(
      is_running ? fmt::runtime("{} was called from inside a unit or a backward pass")
                 : fmt::runtime("{} was called after a backward pass that failed halfway, "
                                "and the engine cannot go on: end the job"),
      call));
}

void AutogradHooks::start_microbatch(std::int64_t index) {
  microbatch_ = index;
  calls_in_microbatch_.clear();
}

void AutogradHooks::draw_by_microbatch(std::uint64_t seed, const std::function<void()>& forward) {
  const Phase phase = at::GradMode::is_enabled() ? Phase::forward : Phase::inference;
  const RandomGuard random(context_.rank_context.device(),
                           hash_of(seed, model_.optimizer_step().number(), microbatch_, phase,
                                   calls_in_microbatch_[{root_unit, phase}]++));
  forward();
}

void AutogradHooks::record_span(const char* phase, Index unit, TimePoint began) const {
  Timeline& timeline = context_.rank_context.runtime().timeline();
  if (!timeline.is_recording()) return;
  timeline.record({"compute", fmt::format("{} {}", phase, context_.table.units[unit].name), began,
                   context_.now()});
}

void AutogradHooks::call(Index unit, bool is_training,
                         const std::function<TensorSlots(bool)>& body) {
  if (pass_) expect_idle("a unit that is not registered inside the unit that calls it");
  const Phase phase = at::GradMode::is_enabled() ? Phase::forward : Phase::inference;
  Weights& weights = model_.weights();
  // No peer need make a call that has no backward.
  const bool fetches = phase == Phase::inference && model_.face().has_pytorchs_rules();
  const bool gathers = weights.is_sharded(unit) && !fetches;
  context_.wait_for_last_stream();
  const bool unpins = fetches && weights.pin(unit) && !keeps_fetched_;
  gathers ? model_.execute(ops::Unshard{unit, phase}) : weights.await_all_gather(unit);
  const auto tracked = phase == Phase::forward ? std::make_shared<TrackedCall>() : nullptr;
  if (tracked) tracked->call.unit = unit;
  auto leave = [&, outer = std::exchange(running_, tracked)] {
    running_ = outer;
    --depth_;
    if (gathers) model_.execute(ops::Reshard{unit});
    if (unpins) weights.unpin(unit);
  };

  ++depth_;
  const ProfiledRange range("forward " + context_.table.units[unit].name);
  const std::uint64_t began = ++clock_;
  const std::uint64_t first_node = next_sequence_number();
  const TimePoint start = context_.now();
  try {
    if (tracked) context_.reach(FaultPoint::forward);
    std::optional<RandomGuard> random;
    if (const auto& seed = context_.options.seed; seed && is_training) {
      random.emplace(context_.rank_context.device(),
                     hash_of(*seed, model_.optimizer_step().number(), microbatch_,
                             context_.table.units[unit].key, phase,
                             splits_sequence() ? tensor_ranks().rank() : 0,
                             calls_in_microbatch_[{unit, phase}]++));
    }
    const auto pooled = pool_allocations();
    const bool may_recompute = tracked && context_.table.units[unit].is_innermost;
    TensorSlots outputs;
    const auto run = [&](bool recomputes) {
      outputs = body(may_recompute && (recomputes || context_.options.recompute));
    };
    AutoSharding* const automatic = may_recompute ? model_.auto_sharding() : nullptr;
    automatic ? automatic->run(unit, run) : run(false);
    if (tracked) {
      tracked->call = {unit, began, ++clock_};
      track(tracked, outputs, first_node);
    }
  } catch (...) {
    leave();
    throw;
  }
  record_span("forward", unit, start);
  leave();
  if (is_idle()) model_.face().after_units();
}

void AutogradHooks::prepare_second_call(Index unit) {
  if (!model_.weights().is_unsharded(unit)) model_.weights().pin(unit);
}

void AutogradHooks::run_again(Index unit, const std::function<void()>& forward) {
  AutoSharding* const automatic = model_.auto_sharding();
  automatic ? automatic->run_again(unit, forward) : forward();
}

// malloc leaves gaps between a step's tensors, of up to half their size and more with each step. A
// C++ program can pool all its tensors from the start, which Python's has made by then.
std::unique_ptr<PooledAllocations> AutogradHooks::pool_allocations() {
  const bool pools = context_.rank_context.device().is_cpu() && context_.table.units.size() > 1 &&
                     (model_.auto_sharding() || model_.face().has_pytorchs_rules());
  has_pooled_ |= pools;
  return pools ? std::make_unique<PooledAllocations>() : nullptr;
}

void AutogradHooks::keep_fetched(bool keeps) {
  keeps_fetched_ = keeps;
  if (!keeps) model_.weights().unpin_all();
}

// A side loss that is computed after the unit's outputs has its backward before theirs. So
// unpacking any tensor that the unit has saved also counts as reaching the call.
void AutogradHooks::run_forward(const std::function<void()>& forward,
                                std::optional<Replay> replay) {
  // Only Python can run its modules a second time without a trace.
  if (model_.face().has_pytorchs_rules()) replay.reset();
  if (!running_ || (!replay && SavedTensorHooks::would_hide_python_hooks())) return forward();
  const at::Device device = context_.rank_context.device();
  const auto watch = [&](const at::Tensor& tensor, UnpackHook unpack) -> UnpackHook {
    // Autograd has another thread for another device.
    if (tensor.device() != device) return unpack;
    return [weak = weak_from_this(), tracked = running_, unpack = std::move(unpack)] {
      const auto hooks = weak.lock();
      if (hooks && tracked->call.ended > 0) hooks->on_call_reached(*tracked, nullptr);
      return unpack();
    };
  };
  if (replay) {
    replay->forward = [weak = weak_from_this(), unit = running_->call.unit,
                       again = std::move(replay->forward)](const Tensors& inputs) {
      const auto hooks = weak.lock();
      hooks ? hooks->run_again(unit, [&] { again(inputs); }) : again(inputs);
    };
    return run_recomputed(forward, std::move(*replay), device, watch);
  }
  const SavedTensorHooks hooks([&](const at::Tensor& tensor) {
    return watch(tensor, [saved = SavedTensor(tensor)] { return saved.get(); });
  });
  forward();
}

// All ranks must start each bucket's reduction on the same side of each SyncBatchNorm's all-reduce.
// But when a bucket is complete depends on the branches that a rank took. So in backward a second
// all-reduce finds the buckets that are complete on every rank, and those are reduced here.
at::Tensor AutogradHooks::sum(Index stats_module, const at::Tensor& values) {
  if (!is_in_backward()) return model_.sum(values, stats_module);
  begin_pass(nullptr);
  std::vector<int> awaited;
  for (Index place = pass_->next; reduce_at(place); ++place) {
    awaited.push_back(pass_->awaited[reduce_at(place)->flat]);
  }
  at::Tensor totals = model_.sum(values, stats_module, Phase::backward);
  if (awaited.empty()) return totals;
  // On the host, so that it does not wait for a device.
  const at::Tensor left =
      model_.sum(at::tensor(awaited).to(at::kDouble), stats_module, Phase::backward);
  for (std::int64_t next = 0; next < left.numel() && left[next].item<int>() == 0; ++next)
    run_next_op();
  return totals;
}

const ops::ReduceGrad* AutogradHooks::reduce_at(Index place) const {
  if (place >= pass_->order.size()) return nullptr;
  return std::get_if<ops::ReduceGrad>(&pass_->order[place].op);
}

void AutogradHooks::track(const std::shared_ptr<TrackedCall>& tracked, const TensorSlots& outputs,
                          std::uint64_t first_node) {
  const UnitCall& call = tracked->call;
  if (outputs.empty() && trains(call.unit)) {
    throw UsageError(fmt::format(
        "unit {:?} returned no tensor that the engine can find, so it would not train: return "
        "tensors, or tuples, containers or plain structs of them",
        context_.table.units[call.unit].name));
  }
  auto hook = [&](const at::TensorBase& tensor) {
    GraphNode* node = tensor.grad_fn().get();
    if (node && sequence_number_of(*node) >= first_node && tracked->nodes.insert(node).second) {
      add_node_hook(*node, std::make_unique<OutputHook>(weak_from_this(), tracked, node));
    }
  };
  for (const at::Tensor* output : outputs) {
    hook(*output);
    // An in-place change to a view routes backward around the view's own node.
    if (output->is_view()) hook(base_of_view(*output));
  }
  // If this rank's branch passed its input through, backward must still come to this call, as it
  // does on the peers. So the outputs are given a node.
  if (tracked->nodes.empty()) {
    for (at::Tensor* output : outputs) {
      if (!output->is_floating_point() || !(trains(call.unit) || output->requires_grad())) continue;
      hook(*output = *output + anchor_.to(output->options()));
    }
  }
  while (!calls_.empty() && calls_.front().expired()) calls_.pop_front();
  calls_.push_back(tracked);
}

bool AutogradHooks::splits_sequence() const {
  return context_.options.tensor.splits_sequence && tensor_ranks().size() > 1;
}

void AutogradHooks::check_loss(const at::Tensor& loss_sum, std::int64_t count, bool trains) {
  if (!loss_sum.defined() || loss_sum.numel() != 1 || count < 0) {
    throw UsageError("an engine takes a loss summed to one number, and a count of 0 or more");
  }
  if (trains && !loss_sum.requires_grad() && count > 0) {
    throw UsageError("the loss has no gradient: was it computed under NoGradGuard, or detached?");
  }
}

void AutogradHooks::backward(const at::Tensor& loss_sum, std::int64_t count,
                             const PassOptions& options) {
  expect_idle("Engine::backward");
  check_loss(loss_sum, count, /*trains=*/true);
  if (context_.options.reproducible && !loss_sum.requires_grad()) {
    throw UsageError(
        "reproducible sums need a backward pass for an empty microbatch too: compute its loss from "
        "the model's outputs");
  }
  model_.face().catch_up();
  if (model_.works_alone() != Solo::drops)
    model_.optimizer_step().count_loss(count == 0 ? at::zeros_like(loss_sum) : loss_sum, count);
  if (!loss_sum.requires_grad()) return;
  // With a count of 0 this loss adds no gradient. The pass still runs, since other ranks run
  // theirs.
  const double seed = count > 0 ? model_.optimizer_step().loss_scale() : 0;
  run_pass({loss_sum}, {at::full_like(loss_sum, seed)}, options,
           count > 0 || context_.shares_microbatches());
}

void AutogradHooks::backward(const Tensors& outputs, const Tensors& gradients,
                             const PassOptions& options) {
  model_.optimizer_step().count_stage_pass();
  Tensors roots;
  Tensors seeds;
  for (Index index = 0; index < outputs.size(); ++index) {
    if (!gradients[index].defined()) continue;
    roots.push_back(outputs[index]);
    seeds.push_back(gradients[index]);
  }
  if (!roots.empty()) run_pass(roots, seeds, options, /*adds=*/true);
}

void AutogradHooks::run_pass(const Tensors& roots, const Tensors& gradients,
                             const PassOptions& options, bool adds) {
  own_pass_ = options;
  adds_ = adds;
  const auto restore = c10::make_scope_exit([&] {
    own_pass_.reset();
    adds_ = true;
  });
  // The mark lets the hooks of another engine tell that this pass is not the program's own.
  run_marked_backward(roots, gradients);
}

// A pass must reduce if it is the step's last, or if gradients are sharded and so cannot be kept
// whole, or are summed in order. So must every pass of a model with a SyncBatchNorm: its
// all-reduces pair this pass with a pass of each peer, and that may be the peer's last, which
// reduces.
bool AutogradHooks::reduces() const {
  const bool is_last = !are_more_to_come_ && (!own_pass_ || own_pass_->is_last);
  const DataGroups& groups = context_.data_groups;
  return is_last || groups.shards_gradients || groups.sums_in_order || has_stats_modules();
}

// A zero-bubble pass defers even the gradients that it has computed already. Otherwise each unit
// would hold a whole gradient buffer until the deferred ones arrive.
void AutogradHooks::run_or_defer(std::function<void()> work) {
  own_pass_ && own_pass_->deferred ? own_pass_->deferred->push_back(std::move(work)) : work();
}

// A gradient may come after its flat has been reduced, from a use outside the unit or from a nested
// pass. That opens the flat again, and the step reduces it once more.
void AutogradHooks::add_gradient(std::function<void(Gradients&)> add) {
  context_.reach(FaultPoint::backward);
  if (!adds_) return;
  run_or_defer([this, add = std::move(add)] {
    const at::NoGradGuard no_grad;
    context_.wait_for_last_stream();
    model_.face().show_gradients();
    add(model_.gradients());
  });
}

// The shortcut bypasses autograd, so it is refused where the program may want the gradient itself:
// in a pass that the program started, and for a weight with a hook.
bool AutogradHooks::take_gradient(const at::Tensor& weight, GradientWriter write) {
  const auto found = parameter_of_handle_.find(identity_of(weight));
  if (!own_pass_ || found == parameter_of_handle_.end() || has_tensor_hooks(weight)) {
    return false;
  }
  begin_pass(nullptr);
  add_gradient(
      [index = found->second, write = std::move(write)](Gradients& all) { all.add(index, write); });
  return true;
}

void AutogradHooks::run_deferred(DeferredWeightGrad work) {
  for (auto& item : work) std::exchange(item, nullptr)();
}

void AutogradHooks::begin_pass(const GraphNode* first_node, const TrackedCall* first_call) {
  if (pass_) return;
  if (!own_pass_ && is_idle()) model_.face().catch_up();
  // LibTorch does not count the graph's root. If that has a hook, it is the first to fire.
  auto is_in_graph = [&](const GraphNode* node) {
    return node == first_node || is_in_backward_graph(node);
  };
  std::vector<UnitCall> calls;
  calls_.remove_if([](const auto& weak) { return weak.expired(); });
  for (const auto& weak : calls_) {
    const auto tracked = weak.lock();
    if (tracked &&
        (tracked.get() == first_call || std::ranges::any_of(tracked->nodes, is_in_graph))) {
      calls.push_back(tracked->call);
    }
  }

  const ParameterTable& table = context_.table;
  pass_ = Pass{.order = plan_backward_order(table, calls),
               .awaited = std::vector<int>(table.flats.size()),
               .pooled = pool_allocations()};
  for (const auto& [node, flat] : accumulators_) {
    if (is_in_graph(node.get())) ++pass_->awaited[flat];
  }
  call_at_end_of_backward(
      [self = shared_from_this()] { under_autograd([&] { self->end_pass(); }); });
}

void AutogradHooks::on_call_reached(const TrackedCall& call, const GraphNode* node) {
  begin_pass(node, &call);
  while (pass_->next < pass_->order.size() && pass_->order[pass_->next].time >= call.call.ended) {
    run_next_op();
  }
}

void AutogradHooks::on_gradient(Index index, const at::Tensor& gradient) {
  begin_pass(nullptr);
  const Parameter& parameter = context_.table.parameters[index];
  int& awaited = pass_->awaited[parameter.flat];
  if (gradient.defined() && context_.options.reproducible) {
    if (awaited < 0) {
      throw UsageError(fmt::format(
          "a nested backward pass reached {:?} after its sum had begun, which cannot be "
          "reproducible: give torch.utils.checkpoint use_reentrant=False",
          parameter.info.name));
    }
    pass_->late.insert(parameter.flat);
  }
  if (gradient.defined()) {
    add_gradient([index, gradient](Gradients& all) { all.add(index, gradient); });
    if (!own_pass_) model_.optimizer_step().count_plain_pass();
    if (!own_pass_ && is_in_marked_backward()) model_.optimizer_step().count_foreign_pass();
  }
  if (awaited > 0) --awaited;

  // The root unit has no call whose end would say that a bucket is complete, so its buckets are
  // reduced as their last gradients arrive. With a SyncBatchNorm, sum() does that instead.
  if (has_stats_modules()) return;
  while (reduce_at(pass_->next) && pass_->awaited[reduce_at(pass_->next)->flat] == 0) {
    run_next_op();
  }
}

void AutogradHooks::run_next_op() {
  const Op op = pass_->order[pass_->next++].op;
  if (const auto* unshard = std::get_if<ops::Unshard>(&op)) {
    if (reduces()) model_.execute(op);
    // A pass that builds a graph saves the weights, and no hook will tell when they are needed.
    if (at::GradMode::is_enabled() && model_.face().has_pytorchs_rules())
      model_.weights().pin(unshard->unit);
    pass_->ranges.emplace_back("backward " + context_.table.units[unshard->unit].name);
    pass_->began.push_back(context_.now());
  } else if (const auto* reshard = std::get_if<ops::Reshard>(&op)) {
    record_span("backward", reshard->unit, pass_->began.back());
    pass_->began.pop_back();
    pass_->ranges.pop_back();
    if (AutoSharding* const automatic = model_.auto_sharding())
      automatic->on_backward(reshard->unit);
    if (reduces()) model_.execute(op);
  } else {
    const Index flat = std::get<ops::ReduceGrad>(op).flat;
    // A use outside the unit is still to come, and a microbatch's gradient is summed in one piece.
    if (context_.options.reproducible && pass_->awaited[flat] > 0)
      return void(pass_->late.insert(flat));
    if (reduces()) run_or_defer([this, op] { model_.execute(op); });
    pass_->awaited[flat] = -1;
    pass_->late.erase(flat);
  }
}

void AutogradHooks::end_pass() {
  while (pass_->next < pass_->order.size()) run_next_op();
  for (const Index flat : pass_->late) {
    run_or_defer([this, flat] { model_.execute(ops::ReduceGrad{flat}); });
  }
  pass_.reset();
  start_microbatch(microbatch_ + context_.data_groups.size());
}

}  // namespace stretto::detail::inline strategies
