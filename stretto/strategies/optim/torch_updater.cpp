#include "stretto/strategies/optim/torch_updater.hpp"

#include <cmath>
#include <map>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/optim.h>

#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {
namespace {

std::size_t count_moments(const Optimizer& optimizer) {
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) return sgd->momentum == 0 ? 0 : 1;
  return std::holds_alternative<TorchOptimizer>(optimizer) ? 0 : 2;
}

/// Five Newton-Schulz steps, with the coefficients of Jordan et al. (2024). They bring the singular
/// values near to 1.
at::Tensor orthogonalised(const at::Tensor& matrix) {
  if (matrix.size(0) > matrix.size(1)) return orthogonalised(matrix.t()).t();
  at::Tensor result = matrix / matrix.norm().clamp_min(1e-7);
  for (int step = 0; step < 5; ++step) {
    const at::Tensor gram = result.mm(result.t());
    result = result.addmm(gram.addmm(gram, gram, -4.7750, 2.0315), result, 3.4445);
  }
  return result;
}

at::Tensor scalar_beside(const at::Tensor& tensor, double value) {
  return at::full({}, value, tensor.options().dtype(at::kFloat));
}

void expect_within(const char* name, double value, double limit = INFINITY) {
  if (value >= 0 && value < limit) return;
  throw UsageError(fmt::format("{} is {}: it must be 0 or more{}", name, value,
                               std::isinf(limit) ? "" : fmt::format(", and below {}", limit)));
}

namespace optim = torch::optim;

template <class State, class Options>
class OptimizerState {
 public:
  OptimizerState(optim::Optimizer& optimizer, const at::Tensor& parameter, std::int64_t steps)
      : options(static_cast<const Options&>(optimizer.param_groups().front().options())),
        parameter_(parameter) {
    auto& kept = optimizer.state()[identity_of(parameter)];
    if (!kept) kept = std::make_unique<State>();
    state = static_cast<State*>(kept.get());
    if constexpr (requires { state->step(); }) state->step(steps);
  }

  void add(const char* name, at::Tensor& tensor) {
    if (!tensor.defined()) tensor = torch::zeros_like(parameter_);
    tensors.emplace_back(name, tensor);
  }

  const Options& options;
  State* state;
  NamedTensors tensors;

 private:
  at::Tensor parameter_;
};

template <class State, class Options>
NamedTensors adam_state(OptimizerState<State, Options> adam) {
  adam.add("exp_avg", adam.state->exp_avg());
  adam.add("exp_avg_sq", adam.state->exp_avg_sq());
  if (adam.options.amsgrad()) adam.add("max_exp_avg_sq", adam.state->max_exp_avg_sq());
  return adam.tensors;
}

/// The state that one of LibTorch's own optimizers keeps for a parameter, to which they give no
/// common interface. It is made if need be, and its count of steps is set.
NamedTensors supplied_state(optim::Optimizer& optimizer, const at::Tensor& parameter,
                            std::int64_t steps) {
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::Adam)) {
    return adam_state<optim::AdamParamState, optim::AdamOptions>({optimizer, parameter, steps});
  }
  if (type == typeid(optim::AdamW)) {
    return adam_state<optim::AdamWParamState, optim::AdamWOptions>({optimizer, parameter, steps});
  }
  if (type == typeid(optim::Adagrad)) {
    OptimizerState<optim::AdagradParamState, optim::AdagradOptions> adagrad(optimizer, parameter,
                                                                            steps);
    adagrad.add("sum", adagrad.state->sum());
    return adagrad.tensors;
  }
  if (type == typeid(optim::RMSprop)) {
    OptimizerState<optim::RMSpropParamState, optim::RMSpropOptions> rms(optimizer, parameter,
                                                                        steps);
    rms.add("square_avg", rms.state->square_avg());
    if (rms.options.momentum() > 0) rms.add("momentum_buffer", rms.state->momentum_buffer());
    if (rms.options.centered()) rms.add("grad_avg", rms.state->grad_avg());
    return rms.tensors;
  }
  if (type == typeid(optim::SGD)) {
    OptimizerState<optim::SGDParamState, optim::SGDOptions> sgd(optimizer, parameter, steps);
    if (sgd.options.momentum() == 0) return {};
    sgd.add("momentum_buffer", sgd.state->momentum_buffer());
    // With dampening, a buffer of zeros would change a parameter's first step.
    if (sgd.options.dampening() == 0) return sgd.tensors;
  }
  throw UsageError(
      "the state of this TorchOptimizer cannot be saved: use LibTorch's Adagrad, Adam, AdamW, "
      "RMSprop, SGD without dampening, or one that has no state");
}

}  // namespace

void validate(const Optimizer& optimizer, const EngineOptions& options) {
  expect_within("clip", options.clip);
  if (options.memory_bytes > 0 && options.sharding != Sharding::automatic) {
    throw UsageError("a budget of memory needs automatic sharding");
  }
  for (const ParameterGroup& group : options.groups) {
    expect_within("a group's lr_scale", group.lr_scale);
    expect_within("a group's weight_decay", group.weight_decay.value_or(0));
  }
  std::visit(
      []<class Settings>(const Settings& settings) {
        expect_within("lr", std::optional<double>(settings.lr).value_or(0));
        expect_within("weight_decay", settings.weight_decay);
        if constexpr (std::is_same_v<Settings, Sgd>) {
          expect_within("momentum", settings.momentum);
          if (settings.nesterov && settings.momentum == 0)
            throw UsageError("nesterov needs momentum");
        } else if constexpr (std::is_same_v<Settings, TorchOptimizer>) {
          if (!settings.make) throw UsageError("a TorchOptimizer needs `make`");
        } else {
          if constexpr (std::is_same_v<Settings, Muon>)
            expect_within("momentum", settings.momentum, 1);
          expect_within("beta1", settings.beta1, 1);
          expect_within("beta2", settings.beta2, 1);
          expect_within("eps", settings.eps);
        }
      },
      optimizer);
}

TorchUpdater::TorchUpdater(const EngineContext& context, const Weights& weights,
                           Optimizer optimizer)
    : context_(context),
      weights_(weights),
      optimizer_(std::move(optimizer)),
      is_muons_(context.table.parameters.size()),
      steps_(is_muons_.size()),
      pieces_(steps_.size()),
      moments_(steps_.size()) {
  const ParameterTable& table = context.table;
  const auto* muon = std::get_if<Muon>(&optimizer_);
  for (Index index = 0; index < table.parameters.size(); ++index) {
    const Parameter& parameter = table.parameters[index];
    if (!table.flats[parameter.flat].trainable) continue;
    is_muons_[index] = muon && parameter.info.shape.size() == 2 &&
                       (!muon->matches || muon->matches(parameter.info));
    const Range range = table.piece(parameter).in_shard;
    if (range.count == 0) continue;
    pieces_[index] = range.of(weights.master(parameter.flat));
    moments_[index].resize(is_muons_[index] ? 1 : count_moments(optimizer_));
    for (at::Tensor& moment : moments_[index]) moment = at::zeros_like(pieces_[index]);
  }
  if (muon) owners_.emplace(context);
  const auto* settings = std::get_if<TorchOptimizer>(&optimizer_);
  if (!settings) return;
  supply(*settings, pieces_);
  if (std::ranges::all_of(supplied_, [](const auto& each) { return is_known(*each); })) return;
  trial_ = try_out(*settings, weights.master(0).options());
  std::ranges::move(supplied_, std::back_inserter(trial_.made));
  if (!trial_.is_elementwise) {
    if (context.splits_model()) {
      throw UsageError(
          "with pipeline or tensor ranks, a TorchOptimizer must treat each element on its own");
    }
    wholes_.resize(pieces_.size());
    for (Index index = 0; index < wholes_.size(); ++index) {
      const Parameter& parameter = table.parameters[index];
      if (!table.flats[parameter.flat].trainable) continue;
      wholes_[index] = weights.read(index).to(weights.master(parameter.flat).device());
    }
  }
  // The ones that train are made last, for a program that keeps a pointer to the newest.
  supply(*settings, trial_.is_elementwise ? pieces_ : wholes_);
}

void TorchUpdater::supply(const TorchOptimizer& settings,
                          const std::vector<at::Tensor>& parameters) {
  std::vector<std::vector<at::Tensor>> by_group(context_.options.groups.size() + 1);
  for (const FlatParameter& flat : context_.table.flats) {
    for (const Index index : flat.parameters) {
      if (!parameters[index].defined()) continue;
      by_group[context_.table.parameters[index].group].push_back(parameters[index]);
    }
  }
  supplied_.clear();
  for (Index group = 0; group < by_group.size(); ++group) {
    // A rank with no piece in a group still makes its optimizer, to read the learning rate from it.
    if (by_group[group].empty())
      by_group[group].push_back(at::empty({0}, weights_.master(0).options()));
    supplied_.push_back(settings.make(by_group[group], weight_decay(group)));
    if (!supplied_.back() || supplied_.back()->param_groups().empty()) {
      throw UsageError("a TorchOptimizer's `make` must return an optimizer of the pieces");
    }
  }
}

std::optional<double> TorchUpdater::own_lr() const {
  if (supplied_.empty() || std::get<TorchOptimizer>(optimizer_).lr) return std::nullopt;
  return supplied_.front()->param_groups().front().options().get_lr();
}

double TorchUpdater::lr_scale(Index group) const {
  return group == 0 ? 1 : context_.options.groups[group - 1].lr_scale;
}

NamedTensors TorchUpdater::state_of(Index parameter) {
  if (!pieces_[parameter].defined() || trial_.is_stateless) return {};
  if (!supplied_.empty()) {
    return supplied_state(*supplied_[context_.table.parameters[parameter].group],
                          pieces_[parameter], steps_[parameter]);
  }
  const std::vector<at::Tensor>& moments = moments_[parameter];
  if (moments.empty()) return {};
  if (moments.size() == 1) return {{"momentum_buffer", moments[0]}};
  return {{"exp_avg", moments[0]}, {"exp_avg_sq", moments[1]}};
}

void TorchUpdater::set_steps(Index parameter, std::int64_t steps) {
  steps_[parameter] = steps;
  state_of(parameter);  // It also sets the count in a supplied optimizer.
}

double TorchUpdater::weight_decay(Index group) const {
  const double usual = std::visit([](auto& settings) { return settings.weight_decay; }, optimizer_);
  return group == 0 ? usual : context_.options.groups[group - 1].weight_decay.value_or(usual);
}

void TorchUpdater::update(const Update& update) {
  if (!wholes_.empty()) update_wholes(update);
  if (const auto* muon = std::get_if<Muon>(&optimizer_)) update_matrices(*muon, update);
  const auto is_used = [&](Index index) { return update.gradients.undivided()[index].defined(); };
  for (Index flat = 0; flat < context_.table.flats.size(); ++flat) {
    if (std::ranges::none_of(context_.table.flats[flat].parameters, is_used)) continue;
    if (wholes_.empty()) update_flat(flat, update);
    update.on_updated(flat);
  }
}

void TorchUpdater::update_wholes(const Update& update) {
  const ParameterTable& table = context_.table;
  const std::vector<at::Tensor>& gradients = update.gradients.undivided();
  std::vector<Batch> batches(supplied_.size());
  for (Index index = 0; index < wholes_.size(); ++index) {
    if (!gradients[index].defined()) continue;
    ++steps_[index];
    Batch& batch = batches[table.parameters[index].group];
    batch.values.push_back(wholes_[index].copy_(weights_.read(index)));
    batch.gradients.push_back(weights_.gather(index, gradients[index]).to(wholes_[index].device()));
  }
  for (Index group = 0; group < batches.size(); ++group) {
    Batch& batch = batches[group];
    batch.group = group;
    batch.lr = update.lr * lr_scale(group);
    batch.divisor = update.gradients.divisor();
    if (!batch.values.empty()) apply(std::get<TorchOptimizer>(optimizer_), batch);
  }
  for (Index index = 0; index < wholes_.size(); ++index) {
    if (!gradients[index].defined() || !pieces_[index].defined()) continue;
    pieces_[index].copy_(
        table.piece(table.parameters[index]).in_parameter.of(wholes_[index].view(-1)));
  }
}

void TorchUpdater::update_matrices(const Muon& settings, const Update& update) {
  const at::ScalarType type =
      context_.options.precision == Precision::fp32 ? at::kFloat : at::kBFloat16;
  std::vector<Index> matrices;
  std::vector<at::Tensor> directions;
  for (Index index = 0; index < is_muons_.size(); ++index) {
    const at::Tensor& gradient = update.gradients.undivided()[index];
    if (!is_muons_[index] || !gradient.defined()) continue;
    if (pieces_[index].defined()) {
      const at::Tensor& mean = moments_[index].front();
      mean.lerp_(gradient.div_(update.gradients.divisor()), 1 - settings.momentum);
      gradient.lerp_(mean, settings.momentum);  // Nesterov's.
    }
    matrices.push_back(index);
    directions.push_back(gradient.to(type));
  }
  directions = owners_.value().map(
      matrices, directions, [](Index, const at::Tensor& whole) { return orthogonalised(whole); });
  for (Index place = 0; place < matrices.size(); ++place) {
    const Parameter& parameter = context_.table.parameters[matrices[place]];
    const at::Tensor& piece = pieces_[matrices[place]];
    if (!piece.defined()) continue;
    const double lr = update.lr * lr_scale(parameter.group);
    const double scale = 0.2 * std::sqrt(std::ranges::max(parameter.info.shape));
    piece.mul_(1 - (lr * weight_decay(parameter.group)))
        .add_(directions[place].to(piece.device()), -lr * scale);
  }
}

void TorchUpdater::update_flat(Index flat, const Update& update) {
  const std::vector<at::Tensor>& gradients = update.gradients.undivided();
  const ParameterTable& table = context_.table;
  std::map<std::pair<Index, std::int64_t>, Batch> batches;
  for (const Index index : table.flats[flat].parameters) {
    if (!gradients[index].defined()) continue;
    const std::int64_t step = ++steps_[index];
    if (!pieces_[index].defined() || is_muons_[index]) continue;
    const Parameter& parameter = table.parameters[index];
    Batch& batch = batches[{parameter.group, step}];
    batch.values.push_back(pieces_[index]);
    batch.gradients.push_back(gradients[index]);
    for (Index kind = 0; kind < moments_[index].size(); ++kind) {
      batch.moments[kind].push_back(moments_[index][kind]);
    }
  }
  for (auto& [key, batch] : batches) {
    std::tie(batch.group, batch.step) = key;
    batch.lr = update.lr * lr_scale(batch.group);
    batch.divisor = update.gradients.divisor();
    std::visit([&](const auto& settings) { apply(settings, batch); }, optimizer_);
  }
}

template <class AnyAdam>
void TorchUpdater::apply(const AnyAdam& settings, const Batch& batch) {
  const at::Tensor& any = batch.values.front();
  const std::vector steps(batch.values.size(), scalar_beside(any, static_cast<double>(batch.step)));
  fused_adam_step({batch.values, batch.gradients, batch.lr, weight_decay(batch.group),
                   scalar_beside(any, batch.divisor)},
                  {!std::is_same_v<AnyAdam, Adam>, batch.moments[0], batch.moments[1], steps,
                   settings.beta1, settings.beta2, settings.eps});
}

void TorchUpdater::apply(const Sgd& settings, const Batch& batch) {
  fused_sgd_step({batch.values, batch.gradients, batch.lr, weight_decay(batch.group),
                  scalar_beside(batch.values.front(), batch.divisor)},
                 batch.moments[0], settings.momentum, settings.nesterov);
}

// LibTorch's optimizers pass over parameters that have no gradient.
void TorchUpdater::apply(const TorchOptimizer& /*settings*/, const Batch& batch) {
  torch::optim::Optimizer& optimizer = *supplied_[batch.group];
  // A schedule or set_lr changes the first optimizer's rate, and the others keep their ratio to it.
  const std::optional<double> first = own_lr();
  std::vector<double> rates;
  for (auto& group : optimizer.param_groups()) {
    const double own = rates.emplace_back(first ? group.options().get_lr() : batch.lr);
    double lr = batch.lr;
    if (first && own != *first) lr = *first == 0 ? own * lr_scale(batch.group) : lr * own / *first;
    group.options().set_lr(lr);
  }
  for (Index piece = 0; piece < batch.values.size(); ++piece) {
    batch.values[piece].mutable_grad() = batch.gradients[piece].div_(batch.divisor);
  }
  optimizer.step();
  for (Index group = 0; group < rates.size(); ++group) {
    optimizer.param_groups()[group].options().set_lr(rates[group]);
  }
  for (const at::Tensor& value : batch.values) value.mutable_grad().reset();
}

}  // namespace stretto::detail::inline strategies
