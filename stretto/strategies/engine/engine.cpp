#include "stretto/strategies/engine.hpp"

#include <fmt/format.h>

#include "stretto/strategies/dealing/dealer.hpp"
#include "stretto/strategies/engine/engine_access.hpp"
#include "stretto/strategies/engine/watched_tensors.hpp"
#include "stretto/strategies/optim/torch_updater.hpp"
#include "stretto/strategies/pipeline/pipeline.hpp"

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
        lr(std::visit([](const auto& all) { return std::optional<double>(all.lr); }, optimizer)) {}

  void take(torch::nn::Module& root) {
    model.scan().add(model.table(), root);
    model.shard_new_parameters();
    finalize(root);
  }

  void finalize(torch::nn::Module& root) {
    module = &root;
    model.finalize();
    hooks = std::make_shared<detail::AutogradHooks>(model);
    hooks->attach();
    dealer.emplace(model, *hooks);
    model.set_face(std::make_unique<detail::WatchedTensors>(model, *hooks));
  }

  detail::Pipeline& pipeline_for(const char* call) {
    if (pipeline) return *pipeline;
    throw UsageError(fmt::format(
        "{} needs an engine made from a Blueprint: with a module, call its own forward", call));
  }

  void backward(const at::Tensor& loss_sum, std::int64_t count, bool is_last) const {
    if (model.context().mesh.pipeline.size() > 1) {
      throw UsageError("a pipeline decides when backward runs: use Engine::run");
    }
    hooks->backward(loss_sum, count, {.is_last = is_last});
  }

  detail::ShardedModel model;
  /// The optimizer's learning rate. Unset if a TorchOptimizer uses those of the optimizers that it
  /// makes.
  const std::optional<double> lr;
  std::shared_ptr<detail::BlockSequence> blocks;
  torch::nn::Module* module = nullptr;
  std::shared_ptr<detail::AutogradHooks> hooks;
  std::optional<detail::Dealer> dealer;
  std::optional<detail::Pipeline> pipeline;
  /// The microbatches that run() has dealt in this step.
  std::int64_t dealt = 0;
};

Engine::Engine(const World& world, torch::nn::Module& module, const Optimizer& optimizer,
               const EngineOptions& options) {
  if (options.pipeline.ranks != 1) {
    throw UsageError("a pipeline needs the model as a sequence of blocks: give it a Blueprint");
  }
  for (const auto& parameter : module.named_parameters()) {
    detail::AutogradHooks::expect_no_engine(parameter.key(), *parameter);
  }
  parts_ = std::make_unique<Parts>(world, optimizer, options);
  parts_->take(module);
}

Engine::Engine(const World& world, const Blueprint& model, const Optimizer& optimizer,
               const EngineOptions& options)
    : parts_(std::make_unique<Parts>(world, optimizer, options)) {
  parts_->blocks = std::make_shared<detail::BlockSequence>(model, parts_->model);
  parts_->finalize(*parts_->blocks);
  parts_->pipeline.emplace(parts_->model, *parts_->hooks, *parts_->dealer, *parts_->blocks);
  parts_->model.weights().gather_lazily();
}

detail::ShardedModel& detail::EngineAccess::model(Engine& engine) { return engine.parts_->model; }

detail::AutogradHooks& detail::EngineAccess::hooks(Engine& engine) { return *engine.parts_->hooks; }

Engine::~Engine() = default;
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;

void Engine::backward(const at::Tensor& loss_sum, std::int64_t count) {
  parts_->backward(loss_sum, count, /*is_last=*/true);
}

void Engine::accumulate(const at::Tensor& loss_sum, std::int64_t count) {
  parts_->backward(loss_sum, count, /*is_last=*/false);
}

void Engine::zero_grad() {
  parts_->hooks->expect_idle("Engine::zero_grad");
  parts_->model.execute(detail::ops::ZeroGrad{});
}

StepResult Engine::step() { return detail::EngineAccess::step(*this, 0); }

StepResult detail::EngineAccess::step(Engine& engine, std::size_t optimizer) {
  Engine::Parts& parts = *engine.parts_;
  parts.hooks->expect_idle("Engine::step");
  parts.hooks->start_microbatch(parts.model.context().data_groups.index);
  parts.dealt = 0;
  OptimizerStep& optimizer_step = parts.model.optimizer_step();
  const std::optional<double> lr =
      optimizer_step.counters().lr ? optimizer_step.counters().lr : parts.lr;
  return parts.model.step({lr ? *lr : optimizer_step.updater().own_lr().value_or(0), optimizer});
}

void detail::EngineAccess::deal(Engine& engine, std::int64_t count,
                                const std::function<void(std::int64_t)>& pass) {
  Engine::Parts& parts = *engine.parts_;
  parts.dealer->deal(count, parts.dealt, pass);
  parts.dealt += count;
}

void detail::EngineAccess::note_draws(Engine& engine) {
  engine.parts_->dealer.value().hinder(Obstacle::draws);
}

// The new parts have the address of the old, where a Checkpointer looks for them.
void detail::EngineAccess::lay_out_again(Engine& engine, torch::nn::Module& module,
                                         const Optimizer& optimizer) {
  Engine::Parts* const parts = engine.parts_.get();
  const World world = parts->model.context().everyone;
  const EngineOptions options = parts->model.context().options;
  const OptimizerStep::Counters counters = parts->model.optimizer_step().counters();
  const OptimizerStep::Round round = parts->model.optimizer_step().round();
  const bool expects_more = parts->hooks->expect_more(false);
  [&]() noexcept {  // NOLINT(bugprone-exception-escape): these options have been accepted before.
    std::destroy_at(parts);
    std::construct_at(parts, world, optimizer, options);
  }();
  parts->take(module);
  parts->model.optimizer_step().counters() = counters;
  parts->model.optimizer_step().go_on_with(round);
  parts->hooks->expect_more(expects_more);
}

void Engine::set_lr(double lr) {
  detail::validate(Sgd{.lr = lr}, {});
  parts_->model.optimizer_step().counters().lr = lr;
}

void Engine::finish() {
  parts_->hooks->expect_idle("Engine::finish");
  parts_->model.face().catch_up();
  parts_->model.uneven_join().join("Engine::finish", detail::Urgency::finish);
  parts_->model.weights().await_idle();
}

void Engine::run(const Microbatches& microbatches, const LossFunction& loss) {
  parts_->model.face().catch_up();
  parts_->pipeline_for("Engine::run").run(microbatches, loss, parts_->dealt);
  parts_->dealt += microbatches.count;
}

bool Engine::is_repeating() const { return parts_->dealer.value().is_repeating(); }

double Engine::evaluate(const Microbatches& microbatches, const LossFunction& loss) {
  detail::Pipeline& pipeline = parts_->pipeline_for("Engine::evaluate");
  const Evaluating evaluating(*parts_->module);
  return pipeline.evaluate(microbatches, loss);
}

Tensors Engine::forward(const Tensors& inputs) {
  return parts_->pipeline_for("Engine::forward").forward(inputs);
}

at::Tensor Engine::get_parameter(const std::string& name) {
  parts_->hooks->expect_idle("Engine::get_parameter");
  return parts_->model.read(name);
}

void Engine::set_parameter(const std::string& name, const at::Tensor& value) {
  parts_->hooks->expect_idle("Engine::set_parameter");
  parts_->model.write(name, value);
}

void Engine::copy_to(torch::nn::Module& copy) {
  for (const auto& tensors : {copy.named_parameters(), copy.named_buffers()}) {
    for (const auto& tensor : tensors) {
      detail::AutogradHooks::expect_no_engine(tensor.key(), *tensor);
      const at::Tensor value = get_parameter(tensor.key());
      if (value.sizes() != tensor->sizes()) {
        throw UsageError(fmt::format("{:?} has another shape in the copy", tensor.key()));
      }
      tensor->detach().copy_(value);
    }
  }
}

const Mesh& Engine::mesh() const { return parts_->model.context().mesh; }

torch::nn::Module& Engine::module() {
  parts_->model.weights().gather_eagerly();
  return *parts_->module;
}

std::vector<ParameterInfo> Engine::parameters() const {
  return parts_->model.parameter_index().parameters();
}

at::ScalarType Engine::dtype() const {
  return detail::type_of(parts_->model.context().options.precision);
}

}  // namespace stretto
