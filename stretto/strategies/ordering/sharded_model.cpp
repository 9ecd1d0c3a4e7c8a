#include "stretto/strategies/ordering/sharded_model.hpp"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/ranges.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/strategies/optim/torch_updater.hpp"
#include "stretto/strategies/sharding/connect.hpp"
#include "stretto/strategies/sharding/strategy_exchange.hpp"

namespace stretto::detail::inline strategies {
namespace {

std::string describe_tensor(const at::Tensor& tensor) {
  return fmt::format("{}{}", c10::toString(tensor.scalar_type()), tensor.sizes().vec());
}

checks::EngineSettings settings_of(const Optimizer& optimizer, const EngineOptions& options,
                                   at::Device device) {
  checks::EngineSettings settings{.optimizer = optimizer.index(),
                                  .sharding = options.sharding,
                                  .shard_group = options.shard_group,
                                  .pipeline = options.pipeline,
                                  .tensor = options.tensor,
                                  .dtype = type_of(options.precision),
                                  .clip = options.clip,
                                  .seed = options.seed,
                                  .overlap = options.overlap,
                                  .offload = options.offload,
                                  .memory_bytes = options.memory_bytes,
                                  .wire = options.wire};
  if (options.reproducible) {
    settings.reproducible_threads = device.is_cpu() ? at::get_num_threads() : 1;
    settings.repeat_every = options.repeat_every;
  }
  auto& fields = settings.optimizer_fields;
  std::visit(
      [&]<class Settings>(const Settings& all) {
        if constexpr (std::is_same_v<Settings, TorchOptimizer>) {
          fields = {all.lr.value_or(NAN), all.weight_decay};
        } else if constexpr (std::is_same_v<Settings, Muon>) {
          fields = {all.lr, all.momentum, all.beta1, all.beta2, all.eps, all.weight_decay};
        } else {
          boost::pfr::for_each_field(all, [&](auto field) { fields.emplace_back(field); });
        }
      },
      optimizer);
  settings.groups.reserve(options.groups.size());
  for (const ParameterGroup& group : options.groups) {
    settings.groups.emplace_back(group.lr_scale, group.weight_decay.value_or(NAN));
  }
  return settings;
}

template <class... Cases>
struct ForEachOp : Cases... {
  using Cases::operator()...;
};

}  // namespace

ShardedModel::ShardedModel(const World& world, const Optimizer& optimizer,
                           const EngineOptions& options)
    : context_(world, options),
      optimizer_(optimizer),
      everyone_(UnevenJoin::of(world)),
      uneven_join_(UnevenJoin::of(context_.mesh.data)),
      weights_(context_) {
  validate(optimizer, options);
  scan_.plan = options.plan;
  everyone_.log(settings_of(optimizer, options, world.device()));
  number_ = uneven_join_.add_engine(
      {[this](const Op& op) { apply(op); },
       [this] { return optimizer_step_ && optimizer_step_->has_worked(); },
       {context_.data_groups.shard_group, context_.data_groups.replicas,
        context_.table.expert_groups.shard_group, context_.table.expert_groups.replicas}});
}

ShardedModel::~ShardedModel() {
  uneven_join_.remove_engine(number_);
  if (!actor_name_.empty()) context_.rank_context.runtime().system().stop(actor_name_);
}

void ShardedModel::shard_new_parameters() {
  const ParameterTable& table = context_.table;
  for (; checked_parameters_ < table.parameters.size(); ++checked_parameters_) {
    const Parameter& parameter = table.parameters[checked_parameters_];
    const at::Tensor& handle = parameter.handles.front();
    uneven_join_.log(checks::HasParameter{
        parameter.info.name, handle.scalar_type(), handle.sizes().vec(), handle.requires_grad(),
        parameter.unit == root_unit ? std::nullopt
                                    : std::optional(table.units[parameter.unit].name)});
  }
  uneven_join_.log(checks::EndOfParameters{});
  everyone_.verify();
  weights_.shard_new_parameters();
}

void ShardedModel::finalize() {
  if (context_.options.reproducible && !scan_.stats_modules.empty()) {
    throw UsageError(fmt::format(
        "{:?} mixes the microbatches that ranks run together, so it cannot be reproducible",
        scan_.stats_modules.front().first));
  }
  parameter_index_.emplace(context_, scan_);
  for (const auto& [name, buffer] : scan_.buffers) {
    uneven_join_.log(checks::HasBuffer{name, buffer.scalar_type(), buffer.sizes().vec()});
    buffer.set_data(buffer.to(context_.rank_context.device()));
  }
  uneven_join_.log(checks::EndOfBuffers{});
  broadcast_buffers(0);

  weights_.finalize(actor_name("shards"));
  gradients_.emplace(context_);
  replicated_.emplace(context_, *parameter_index_);
  optimizer_step_.emplace(context_, weights_, *gradients_, *replicated_, optimizer_, number_);
  RankRuntime& runtime = context_.rank_context.runtime();
  actor_name_ = actor_name("sharding");
  context_.actor = runtime.system().spawn<ShardingActor>(
      actor_name_, runtime.collectives(), runtime.device(),
      ShardingPlan{weights_.gather_plans(), context_.options.overlap, gradients_->pool_sizes()},
      context_.options.strategy ? make_strategy_exchange(context_, actor_name_)
                                : std::make_unique<CollectiveExchange>(runtime.collectives()));
  context_.step = [this] { return optimizer_step_->number(); };
  context_.actor.send(ShardsChanged{context_.rank_context.record_event()});
  replicated_->broadcast_tied(weights_);
  if (!context_.rank_context.device().is_cpu()) connect_communicators(context_, *replicated_);
  if (context_.options.sharding == Sharding::automatic) {
    auto_sharding_.emplace(context_, weights_, *gradients_,
                           context_.mesh.tensor.size() > 1 || context_.shares_microbatches() ||
                               !scan_.stats_modules.empty());
  }
}

std::string ShardedModel::actor_name(std::string_view kind) const {
  return fmt::format("stretto.{}.{:x}", kind, hash_of(context_.data_groups.everyone, number_));
}

std::string ShardedModel::subject_of(const Op& op) const {
  const ParameterTable& table = context_.table;
  return std::visit(
      ForEachOp{
          [&](const ops::Unshard& unshard) { return table.units[unshard.unit].name; },
          [&](const ops::Reshard& reshard) { return table.units[reshard.unit].name; },
          [&](const ops::ReduceGrad& reduce) { return table.flats[reduce.flat].label; },
          [&](const ops::AllReduce& sum) {
            return sum.stats_module ? scan_.stats_modules[*sum.stats_module].first : std::string();
          },
          [&](const ops::ReadParameter& get) { return table.parameters[get.parameter].info.name; },
          [](const auto& /*other*/) { return std::string(); }},
      op);
}

void ShardedModel::log(const Op& op) {
  if (!uneven_join_.is_alone()) uneven_join_.log(LoggedOp{number_, op, subject_of(op)});
}

void ShardedModel::log_scripted(std::string payload, std::string description) {
  context_.wait_for_last_stream();
  uneven_join_.log(LoggedOp{number_, ops::Scripted{std::move(payload)}, std::move(description)});
}

void ShardedModel::work_alone(std::optional<Solo> solo) {
  if (std::exchange(solo_, solo) == Solo::holds) weights_.unpin_all();
}

bool ShardedModel::apply_alone(const Op& op) {
  const at::NoGradGuard no_grad;
  context_.wait_for_last_stream();
  const bool holds = solo_ == Solo::holds;
  if (const auto* unshard = std::get_if<ops::Unshard>(&op)) {
    weights_.unshard_alone(unshard->unit);
  } else if (const auto* reshard = std::get_if<ops::Reshard>(&op)) {
    weights_.reshard_alone(reshard->unit, holds);
  } else if (const auto* reduce = std::get_if<ops::ReduceGrad>(&op)) {
    gradients_->set_aside(reduce->flat, holds);
  } else {
    return false;
  }
  return true;
}

void ShardedModel::execute(const Op& op) {
  if (solo_ && apply_alone(op)) return;
  log(op);
  apply(op);
}

void ShardedModel::apply(const Op& op) {
  const at::NoGradGuard no_grad;
  context_.wait_for_last_stream();
  std::visit(
      ForEachOp{
          [&](const ops::Unshard& unshard) { weights_.unshard(unshard.unit, unshard.phase); },
          [&](const ops::Reshard& reshard) { weights_.reshard(reshard.unit); },
          [&](const ops::ReduceGrad& reduce) { gradients_->end_pass(reduce.flat); },
          [&](const ops::ReduceHeld& turn) { gradients_->reduce_held(turn.holders, turn.is_last); },
          [&](const ops::AllReduce& sum) {
            all_reduce(sum,
                       at::zeros({sum.count},
                                 sum.is_on_host ? at::kDouble : context_.on_device(at::kDouble)));
          },
          [&](const ops::ReadParameter& get) { weights_.read(get.parameter); },
          [&](const ops::ZeroGrad& /*zero*/) { discard_gradients(); },
          [&](const ops::Step& step) { take_step(step); },
          [&](const ops::Scripted& scripted) { face_->follow(scripted.payload); }},
      op);
}

StepResult ShardedModel::step(const ops::Step& step) {
  face_->catch_up();
  uneven_join_.join("Engine::step", Urgency::step);
  log(step);
  return take_step(step);
}

StepResult ShardedModel::take_step(const ops::Step& step) {
  context_.wait_for_last_stream();
  if (context_.reach(FaultPoint::step).nan_gradient) gradients_->inject_nan();
  // Each rank verifies its log before it enters the step's all-reduce. So once that has completed,
  // all logs have matched, and no weight changes after a mismatch.
  everyone_.verify();
  if (!scan_.buffers.empty() && !uneven_join_.is_alone()) {
    const World& world = context_.mesh.data;
    const at::Tensor first_worker =
        at::tensor(optimizer_step_->has_worked_in_step() ? world.rank() : world.size());
    world.all_reduce(first_worker, Reduction::min);
    broadcast_buffers(first_worker.item<int>() % world.size());
  }
  const std::int64_t number = optimizer_step_->number();
  const StepResult result = optimizer_step_->step(step.lr, step.optimizer);
  if (!face_->has_pytorchs_rules()) discard_gradients();
  if (auto_sharding_ && result.step == number) {
    if (!result.skipped) ++updates_;
    auto_sharding_->after_step(updates_ > (optimizer_step_->updater().makes_state_late() ? 1 : 0));
  }
  return result;
}

void ShardedModel::discard_gradients() {
  optimizer_step_->discard();
  face_->hide_gradients();
}

// Broadcasts all buffers in one call, as bytes.
void ShardedModel::broadcast_buffers(Rank source) {
  if (scan_.buffers.empty() || uneven_join_.is_alone()) return;
  std::vector<at::Tensor> parts;
  parts.reserve(scan_.buffers.size());
  for (const auto& [name, buffer] : scan_.buffers) {
    parts.push_back(buffer.detach().clone(at::MemoryFormat::Contiguous).view(-1).view(at::kByte));
  }
  const at::Tensor bytes = at::cat(parts);
  context_.mesh.data.broadcast(bytes, source);
  std::int64_t offset = 0;
  for (Index index = 0; index < parts.size(); ++index) {
    const at::Tensor buffer = scan_.buffers[index].second.variable_data();
    const at::Tensor part = parts[index].copy_(bytes.narrow(0, offset, parts[index].numel()));
    buffer.copy_(part.view(buffer.scalar_type()).view(buffer.sizes()));
    offset += part.numel();
  }
}

at::Tensor ShardedModel::all_reduce(const ops::AllReduce& op, at::Tensor values) {
  context_.mesh.data.all_reduce(values);
  if (op.stats_module && op.phase == Phase::forward) {
    scan_.stats_modules[*op.stats_module].second->on_sum(values);
  }
  return values;
}

at::Tensor ShardedModel::sum(const at::Tensor& values, std::optional<Index> stats_module,
                             Phase phase) {
  const ops::AllReduce op{values.numel(), values.is_cpu(), stats_module, phase};
  log(op);
  return all_reduce(op, values.detach().clone());
}

const at::Tensor* ShardedModel::buffer_named(const std::string& name) const {
  for (const auto& [own, buffer] : scan_.buffers) {
    if (own == name) return &buffer;
  }
  return nullptr;
}

at::Tensor ShardedModel::read(const std::string& name) {
  face_->catch_up();
  context_.wait_for_last_stream();
  const IndexEntry& entry = parameter_index_->at(name);
  const World& stages = context_.mesh.pipeline;
  const Rank holder = entry.holders.front();
  at::Tensor value;
  if (stages.rank() != holder) {
    value = at::empty(entry.info.shape, context_.on_device(entry.type));
  } else if (entry.is_buffer) {
    value = buffer_named(name)->detach().clone(at::MemoryFormat::Contiguous);
  } else {
    const Index index = *context_.table.find(entry.info.name);
    log(ops::ReadParameter{index});
    value = weights_.read(index);
  }
  if (stages.size() > 1) stages.broadcast(value, holder);
  return value.cpu();
}

void ShardedModel::write(const std::string& name, const at::Tensor& value) {
  const IndexEntry& entry = parameter_index_->at(name);
  if (!value.defined() || value.sizes() != at::IntArrayRef(entry.info.shape)) {
    throw UsageError(fmt::format("{:?} has the shape {}, and cannot take {}", name,
                                 entry.info.shape,
                                 value.defined() ? describe_tensor(value) : "an undefined tensor"));
  }
  face_->catch_up();
  everyone_.log(checks::SetParameter{name});
  // A peer may still be fetching the old value.
  if (context_.data_groups.shards_parameters) context_.mesh.data.barrier();
  at::Tensor agreed = value.detach();
  // Weights::write takes the value of its stage's first rank.
  const World& ranks = entry.is_buffer ? context_.everyone : context_.mesh.pipeline;
  if (ranks.size() > 1) {
    agreed = agreed.to(context_.on_device(entry.type), /*non_blocking=*/false, /*copy=*/true);
    ranks.broadcast(agreed, 0);
  }
  if (const at::Tensor* buffer = buffer_named(name)) buffer->variable_data().copy_(agreed);
  if (const Index* index = context_.table.find(entry.info.name)) {
    weights_.write(*index, agreed);
  } else if (!entry.is_buffer) {
    // Every stage counts the change, so that a read from any of them waits for it.
    weights_.begin_change();
    weights_.end_change();
  }
}

}  // namespace stretto::detail::inline strategies
