#include "stretto/strategies/engine/state.hpp"

#include <ATen/ATen.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/strategies/engine/engine_access.hpp"

namespace stretto::detail::inline strategies {
namespace {

/// The part of a rank's piece of a parameter that it saves. The piece's replicas share that work.
Range own_part(const DataGroups& data_groups, std::int64_t count) {
  const int replicas = static_cast<int>(data_groups.replicas.size());
  return TensorPlace{data_groups.index / data_groups.shards(), replicas}.share_of(count);
}

auto assigning_to(const at::Tensor& place) {
  return [place](const at::Tensor& loaded) { place.variable_data().copy_(loaded); };
}

void add_parameter(ShardedModel& model, Index index, bool with_optimizer,
                   std::vector<StateTensor>& all) {
  const auto& [table, mesh] = std::tie(model.context().table, model.context().mesh);
  const Parameter& parameter = table.parameters[index];
  const std::string& name = parameter.info.name;
  const bool is_first_copy = model.replicated().is_first_copy(parameter.flat);
  const bool is_first_holder = is_first_copy && mesh.data.rank() == 0 && mesh.tensor.rank() == 0;

  const Piece piece = table.piece(parameter);
  const Range part = own_part(table.groups_of(parameter), piece.in_parameter.count);
  const bool saves = parameter.range.count == 0 ? is_first_holder : is_first_copy && part.count > 0;
  auto add = [&](const std::string& role, const at::Tensor& values) {
    if (values.dim() == 0) {
      return all.push_back(
          StateTensor::copy_of(role + "/" + name, values, is_first_holder, assigning_to(values)));
    }
    all.push_back({role + "/" + name, parameter.info.shape, table.slice(parameter), values,
                   saves ? std::optional(part) : std::nullopt});
  };
  add("model", piece.in_shard.of(model.weights().master(parameter.flat)));
  if (!table.flats[parameter.flat].trainable || !with_optimizer) return;

  Updater& updater = model.optimizer_step().updater();
  for (const auto& [role, values] : updater.state_of(index)) add(role, values);
  all.push_back(StateTensor::copy_of("updates/" + name,
                                     at::scalar_tensor(updater.steps_of(index), at::kLong),
                                     is_first_holder, [&updater, index](const at::Tensor& steps) {
                                       updater.set_steps(index, steps.item<std::int64_t>());
                                     }));
}

std::vector<StateTensor> tensors_of(ShardedModel& model, bool with_optimizer) {
  const EngineContext& context = model.context();
  context.wait_for_last_stream();
  model.face().catch_up();
  model.weights().absorb_writes();
  std::vector<StateTensor> all;
  for (Index index = 0; index < context.table.parameters.size(); ++index) {
    add_parameter(model, index, with_optimizer, all);
  }
  const auto& [data, pipeline, tensor] = context.mesh;
  for (const auto& [name, buffer] : model.scan().buffers) {
    const bool is_first_holder =
        data.rank() == 0 && tensor.rank() == 0 &&
        model.parameter_index().at(name).holders.front() == pipeline.rank();
    all.push_back(
        StateTensor::copy_of("model/" + name, buffer, is_first_holder, assigning_to(buffer)));
  }
  return all;
}

template <class Number>
StateTensor number(const char* name, Number& value, bool is_saved_here) {
  return StateTensor::copy_of(
      name, at::scalar_tensor(value, c10::CppTypeToScalarType<Number>::value), is_saved_here,
      [&value](const at::Tensor& loaded) { value = loaded.item<Number>(); });
}

}  // namespace

StateTensor StateTensor::copy_of(std::string name, const at::Tensor& whole, bool is_saved_here,
                                 std::function<void(const at::Tensor&)> assign) {
  const std::int64_t count = whole.numel();
  return {std::move(name),
          whole.sizes().vec(),
          Slice::whole(count),
          whole.detach().clone(at::MemoryFormat::Contiguous).view(-1),
          is_saved_here ? std::optional(Range{0, count}) : std::nullopt,
          std::move(assign)};
}

EngineState::EngineState(Engine& engine) : model_(&EngineAccess::model(engine)) {}

const World& EngineState::world() const { return model_->context().everyone; }

std::optional<StepResult> EngineState::take_result() const {
  return model_->optimizer_step().take_result();
}

bool EngineState::scales_loss() const {
  return model_->context().options.precision == Precision::fp16;
}

at::Device EngineState::optimizer_device() const {
  const EngineContext& context = model_->context();
  return context.options.offload ? at::kCPU : context.rank_context.device();
}

std::vector<StateTensor> EngineState::weights() const {
  std::vector<StateTensor> all = tensors_of(*model_, /*with_optimizer=*/false);
  for (StateTensor& tensor : all) tensor.name.erase(0, tensor.name.find('/') + 1);
  return all;
}

std::vector<StateTensor> EngineState::tensors() const {
  std::vector<StateTensor> all = tensors_of(*model_, /*with_optimizer=*/true);
  OptimizerStep::Counters& counters = model_->optimizer_step().counters();
  const bool is_first_holder = world().rank() == 0;
  all.push_back(number("steps", counters.steps, is_first_holder));
  all.push_back(number("finite_steps", counters.finite_steps, is_first_holder));
  all.push_back(number("loss_scale", counters.loss_scale, is_first_holder));
  all.push_back(StateTensor::copy_of(
      "lr", at::scalar_tensor(counters.lr.value_or(0), at::kDouble), is_first_holder && counters.lr,
      [&counters](const at::Tensor& loaded) { counters.lr = loaded.item<double>(); }));
  all.back().is_optional = true;
  return all;
}

// The first row tells what the timings are for, and each further one is a flat's.
std::optional<StateTensor> EngineState::reduction_timings(const std::string& name) const {
  const EngineContext& context = model_->context();
  AutoSharding* const automatic = model_->auto_sharding();
  if (!automatic && !context.data_groups.is_hybrid()) return std::nullopt;
  const auto layout = static_cast<std::int64_t>(
      hash_of(context.options.sharding, context.options.memory_bytes, context.data_groups.everyone,
              context.data_groups.shards(), context.mesh.tensor.size(),
              context.table.expert_groups.size()));
  std::vector<std::int64_t> numbers{layout, automatic && automatic->has_chosen() ? 1 : 0};
  Gradients& gradients = model_->gradients();
  for (Index flat = 0; flat < context.table.flats.size(); ++flat) {
    numbers.insert(numbers.end(),
                   {gradients.timing(flat).defers ? 1 : 0, gradients.timing(flat).passes});
  }
  const auto assign = [layout, automatic, &gradients](const at::Tensor& loaded) {
    const auto rows = loaded.accessor<std::int64_t, 2>();
    if (rows[0][0] != layout) return;
    for (std::int64_t row = 1; row < rows.size(0); ++row) {
      gradients.set_timing(row - 1, {rows[row][0] != 0, rows[row][1]});
    }
    if (automatic) automatic->adopt_timings(rows[0][1] != 0);
  };
  return StateTensor::copy_of(name, at::tensor(numbers).view({-1, 2}), true, assign);
}

void EngineState::expect(const std::string& name, at::ScalarType type,
                         at::IntArrayRef shape) const {
  const std::size_t slash = name.find('/');
  if (slash == name.npos) return;
  const std::string role = name.substr(0, slash);
  const Index* index = model_->table().find(name.substr(slash + 1));
  if (!index || role == "model" || role == "updates") return;
  const bool is_sliced = shape.equals(model_->table().parameters[*index].info.shape);
  model_->optimizer_step().updater().expect_state(*index, role, type, is_sliced);
}

std::map<std::string, at::Tensor> EngineState::own_shares() const {
  const EngineContext& context = model_->context();
  context.wait_for_last_stream();
  std::map<std::string, at::Tensor> shares;
  for (const Parameter& parameter : context.table.parameters) {
    if (!model_->replicated().is_first_copy(parameter.flat)) continue;
    const at::Tensor piece =
        context.table.piece(parameter).in_shard.of(model_->weights().master(parameter.flat));
    shares[parameter.info.name] =
        own_part(context.table.groups_of(parameter), piece.numel()).of(piece);
  }
  return shares;
}

void EngineState::hold_until(Future<> read) const { model_->weights().hold_until(std::move(read)); }

void EngineState::load(const std::function<void()>& fill) const {
  const at::NoGradGuard no_grad;
  Weights& weights = model_->weights();
  model_->discard_gradients();
  weights.begin_change();
  fill();
  for (Index flat = 0; flat < model_->context().table.flats.size(); ++flat)
    weights.all_gather(flat);
  weights.end_change();
}

}  // namespace stretto::detail::inline strategies
