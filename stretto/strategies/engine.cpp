#include "stretto/strategies/engine.hpp"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "stretto/strategies/block_sequence.hpp"
#include "stretto/strategies/passes.hpp"

namespace stretto {
namespace {

/// Puts a module in evaluation mode, and each of its parts back in the mode that it had.
class Evaluating {
 public:
  explicit Evaluating(torch::nn::Module& module) {
    module.apply([&](torch::nn::Module& part) { modes_.emplace_back(&part, part.is_training()); });
    module.eval();
  }
  ~Evaluating() {
    for (const auto& [part, was_training] : modes_) part->train(was_training);
  }
  Evaluating(const Evaluating&) = delete;
  Evaluating& operator=(const Evaluating&) = delete;

 private:
  const at::NoGradGuard no_grad_;
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
};

}  // namespace

struct Engine::Parts {
  Parts(const World& world, const Optimizer& optimizer, const EngineOptions& options)
      : model(world, optimizer, options),
        lr(std::visit([](const auto& settings) { return settings.lr; }, optimizer)) {}

  void seal(torch::nn::Module& root) {
    module = &root;
    model.seal();
    passes = std::make_shared<detail::Passes>(model);
    passes->attach();
  }

  detail::BlockSequence& sequence(const char* call) const {
    if (blocks) return *blocks;
    throw UsageError(fmt::format(
        "{} needs an engine made from a Blueprint: with a module, call its own forward", call));
  }

  Loss loss_of(const Microbatches& microbatches, std::int64_t index,
               const LossFunction& loss) const {
    Microbatch microbatch = microbatches.load(index);
    for (at::Tensor& target : microbatch.targets) {
      target = target.to(model.context().site.device(), /*non_blocking=*/true);
    }
    return loss(blocks->forward(microbatch.inputs), microbatch.targets);
  }

  detail::ShardedModel model;
  double lr;
  std::shared_ptr<detail::BlockSequence> blocks;
  torch::nn::Module* module = nullptr;
  std::shared_ptr<detail::Passes> passes;
  /// The microbatches that run() has dealt in this step.
  std::int64_t dealt = 0;
};

Engine::Engine(const World& world, torch::nn::Module& module, const Optimizer& optimizer,
               const EngineOptions& options) {
  for (const auto& parameter : module.named_parameters()) {
    detail::Passes::expect_unclaimed(parameter.key(), *parameter);
  }
  parts_ = std::make_unique<Parts>(world, optimizer, options);
  detail::ShardedModel& model = parts_->model;
  model.survey().add(model.table(), module, "", detail::root_unit);
  model.adopt_new();
  parts_->seal(module);
}

Engine::Engine(const World& world, const Blueprint& model, const Optimizer& optimizer,
               const EngineOptions& options)
    : parts_(std::make_unique<Parts>(world, optimizer, options)) {
  parts_->blocks = std::make_shared<detail::BlockSequence>(model, parts_->model);
  parts_->seal(*parts_->blocks);
}

Engine::~Engine() = default;
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;

void Engine::backward(const at::Tensor& loss_sum, std::int64_t count) {
  parts_->passes->backward(loss_sum, count, /*is_last=*/true);
}

void Engine::accumulate(const at::Tensor& loss_sum, std::int64_t count) {
  parts_->passes->backward(loss_sum, count, /*is_last=*/false);
}

void Engine::zero_grad() {
  parts_->passes->expect_idle("Engine::zero_grad");
  parts_->model.make({detail::Move::Kind::discard});
}

StepResult Engine::step() {
  parts_->passes->expect_idle("Engine::step");
  parts_->passes->start_microbatch(parts_->model.context().layout.index);
  parts_->dealt = 0;
  return parts_->model.step(parts_->lr);
}

void Engine::set_lr(double lr) {
  detail::validate(Sgd{.lr = lr}, {});
  parts_->lr = lr;
}

void Engine::finish() {
  parts_->passes->expect_idle("Engine::finish");
  parts_->model.lockstep().finish();
}

void Engine::run(const Microbatches& microbatches, const LossFunction& loss) {
  parts_->sequence("Engine::run");
  const World& world = parts_->model.context().world;
  // All ranks reduce in the same round, the last, whether they work in it or follow.
  const std::int64_t last_round = (microbatches.count - 1) / world.size();
  for (std::int64_t index = world.rank(); index < microbatches.count; index += world.size()) {
    parts_->passes->start_microbatch(parts_->dealt + index);
    const Loss result = parts_->loss_of(microbatches, index, loss);
    parts_->passes->backward(result.sum, result.count, index / world.size() == last_round);
  }
  parts_->dealt += microbatches.count;
  if (microbatches.count % world.size() != 0) parts_->model.lockstep().meet("Engine::run");
}

double Engine::evaluate(const Microbatches& microbatches, const LossFunction& loss) {
  const Evaluating evaluating(parts_->sequence("Engine::evaluate"));
  const detail::Context& context = parts_->model.context();
  const World& world = context.world;
  const at::Tensor own = at::zeros({2}, context.on_device(at::kDouble));
  for (std::int64_t index = world.rank(); index < microbatches.count; index += world.size()) {
    const Loss result = parts_->loss_of(microbatches, index, loss);
    own[0] += result.sum.reshape({});
    own[1] += result.count;
  }
  parts_->model.lockstep().meet("Engine::evaluate");
  const at::Tensor totals = parts_->model.sum(own);
  return (totals[0] / totals[1]).item<double>();
}

Tensors Engine::forward(const Tensors& inputs) {
  return parts_->sequence("Engine::forward").forward(inputs);
}

at::Tensor Engine::get_parameter(const std::string& name) {
  parts_->passes->expect_idle("Engine::get_parameter");
  return parts_->model.read(name);
}

void Engine::set_parameter(const std::string& name, const at::Tensor& value) {
  parts_->passes->expect_idle("Engine::set_parameter");
  parts_->model.write(name, value);
}

void Engine::copy_to(torch::nn::Module& copy) {
  for (const auto& tensors : {copy.named_parameters(), copy.named_buffers()}) {
    for (const auto& tensor : tensors) {
      detail::Passes::expect_unclaimed(tensor.key(), *tensor);
      const at::Tensor value = get_parameter(tensor.key());
      if (value.sizes() != tensor->sizes()) {
        throw UsageError(fmt::format("{:?} has another shape in the copy", tensor.key()));
      }
      tensor->detach().copy_(value);
    }
  }
}

torch::nn::Module& Engine::module() { return *parts_->module; }

std::vector<ParameterInfo> Engine::parameters() const {
  std::vector<ParameterInfo> all;
  for (const auto& parameter : parts_->model.context().table.parameters)
    all.push_back(parameter.info);
  return all;
}

at::ScalarType Engine::dtype() const {
  return detail::type_of(parts_->model.context().options.precision);
}

}  // namespace stretto
