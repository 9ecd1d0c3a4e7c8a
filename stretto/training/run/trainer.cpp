#include "stretto/training/run/trainer.hpp"

#include <chrono>
#include <optional>

#include <fmt/format.h>
#include <sys/resource.h>
#include <torch/types.h>

#include "stretto/strategies/engine.hpp"
#include "stretto/tensors/site.hpp"
#include "stretto/training/data/batches.hpp"
#include "stretto/training/models/language_model.hpp"
#include "stretto/training/models/save.hpp"
#include "stretto/training/run/inputs.hpp"
#include "stretto/training/run/progress.hpp"
#include "stretto/training/run/record.hpp"

namespace stretto::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// More than fp16 needs to halve its loss scale from the first value to the least.
constexpr std::int64_t most_skipped_in_a_row = 50;

Optimizer optimizer_for(const TrainSettings& settings) {
  if (settings.optimizer == OptimizerKind::sgd) {
    return Sgd{
        .lr = settings.lr, .momentum = settings.momentum, .weight_decay = settings.weight_decay};
  }
  return AdamW{.lr = settings.lr,
               .beta1 = settings.beta1,
               .beta2 = settings.beta2,
               .weight_decay = settings.weight_decay};
}

EngineOptions options_for(const TrainSettings& settings, const RunLayout& layout) {
  const ParameterGroup biases_and_norms{
      .matches = [](const ParameterInfo& parameter) { return parameter.shape.size() < 2; },
      .weight_decay = 0.0};
  return {.sharding = settings.sharding,
          .shard_group = layout.shard_group,
          .pipeline = layout.pipeline,
          .tensor = layout.tensor,
          .precision = settings.precision,
          .recompute = settings.recompute,
          .clip = settings.clip,
          .groups = {biases_and_norms},
          .schedule = WarmupDecay{.warmup = settings.warmup,
                                  .steps = settings.steps,
                                  .decay = settings.lr_schedule,
                                  .min_lr = settings.min_lr},
          .seed = static_cast<std::uint64_t>(settings.seed)};
}

double peak_rss_bytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * 1024;
}

class Trainer {
 public:
  Trainer(const World& world, const TrainSettings& settings, bool on_terminal)
      : world_(world),
        settings_(settings),
        layout_(layout_of(settings, world.size())),
        inputs_(open_inputs(settings)),
        order_(inputs_.training.count(),
               settings.no_shuffle ? std::nullopt : std::optional<std::uint64_t>(settings.seed)),
        engine_(world, blueprint_of(inputs_.model, settings.seq_len), optimizer_for(settings),
                options_for(settings, layout_)),
        loss_(next_token_loss(engine_.mesh().tensor)) {
    settings_.micro_batch = micro_batch_for(settings, inputs_.model.outline, world.size());
    if (world.rank() != 0) return;
    progress_.emplace(settings_, stdout, on_terminal);
    if (settings_.out) record_.emplace(*settings_.out);
  }

  void run() {
    announce();
    for (std::int64_t step = 1; step <= settings_.steps; ++step) {
      StepMetrics metrics = train_step(step);
      if (evaluates_at(step)) metrics.val_loss = evaluate(*inputs_.validation);
      if (record_) record_->stepped(metrics);
      if (progress_) progress_->stepped(metrics);
      expect_progress(metrics);
    }
    if (settings_.out) save(model_folder(*settings_.out));
    if (settings_.generate > 0) generate();
    engine_.finish();
    if (record_) record_->ended(settings_.steps);
  }

 private:
  void announce() {
    const std::int64_t parameters = inputs_.model.outline.parameter_count();
    if (record_) record_->started(settings_, world_.size(), parameters);
    if (!progress_) return;
    progress_->say(
        fmt::format("{}: {} parameters, {}", shown(settings_.model), fmt::group_digits(parameters),
                    inputs_.model.weights.empty() ? "initialised from the seed" : "loaded"));
    progress_->say(fmt::format(
        "{} on {} {} rank{}; {} of {} samples a step, in microbatches of {}",
        word_for(settings_.sharding), world_.size(), world_.device().is_cuda() ? "GPU" : "CPU",
        world_.size() == 1 ? "" : "s", settings_.global_batch,
        fmt::group_digits(inputs_.training.count()), *settings_.micro_batch));
    if (layout_.data_ranks() < world_.size()) {
      progress_->say(describe(layout_, inputs_.model.outline, settings_.seq_len));
    }
  }

  StepMetrics train_step(std::int64_t step) {
    const Clock::time_point start = Clock::now();
    const Duration waited_before = WorldAccess::site(world_)->waited();
    const std::int64_t batch = settings_.global_batch;
    engine_.run(microbatches_of(inputs_.training, order_.slice((step - 1) * batch, batch),
                                *settings_.micro_batch, world_.device()),
                loss_);
    const StepResult result = engine_.step();

    // Not the result's own figure, which would include the last evaluation.
    const Duration waited = WorldAccess::site(world_)->waited() - waited_before;
    at::Tensor greatest =
        at::tensor({to_seconds(waited), peak_rss_bytes()}, at::kDouble).to(world_.device());
    world_.all_reduce(greatest, Reduction::max);
    greatest = greatest.cpu();
    return {.step = step,
            .loss = result.loss,
            .grad_norm = result.grad_norm,
            .lr = result.lr,
            .step_seconds = to_seconds(Clock::now() - start),
            .comm_wait_seconds = greatest[0].item<double>(),
            .peak_rss_bytes = greatest[1].item<std::int64_t>(),
            .skipped = result.skipped};
  }

  void expect_progress(const StepMetrics& metrics) {
    skipped_in_a_row_ = metrics.skipped ? skipped_in_a_row_ + 1 : 0;
    if (skipped_in_a_row_ < most_skipped_in_a_row) return;
    // So that no rank ends the job before rank 0 has recorded the step.
    world_.barrier();
    throw Error(fmt::format(
        "the run has diverged: the gradient was not finite in any of steps {} to {}; lower --lr",
        metrics.step - skipped_in_a_row_ + 1, metrics.step));
  }

  bool evaluates_at(std::int64_t step) const {
    return inputs_.validation &&
           (step == settings_.steps || (settings_.eval_every && step % *settings_.eval_every == 0));
  }

  double evaluate(const Samples& samples) {
    SampleOrder in_turn(samples.count(), std::nullopt);
    return engine_.evaluate(microbatches_of(samples, in_turn.slice(0, samples.count()),
                                            *settings_.micro_batch, world_.device()),
                            loss_);
  }

  void save(const std::filesystem::path& folder) {
    save_model(world_, engine_, inputs_.model, settings_.save_dtype, folder);
    if (record_) record_->saved_model(settings_.steps);
    if (progress_) progress_->say("saved the model to " + shown(folder.native()));
  }

  // Every rank writes it, so that none waits for a time that depends on its length.
  void generate() {
    const std::string text =
        generate_text(engine_, world_.device(),
                      {.prompt = settings_.prompt,
                       .bytes = settings_.generate,
                       .context = settings_.seq_len,
                       .granule = settings_.sequence_parallel ? settings_.tensor : 1,
                       .temperature = settings_.temperature,
                       .seed = static_cast<std::uint64_t>(settings_.seed)});
    if (!progress_) return;
    progress_->say("\nA sample of what the model writes:\n");
    progress_->quote(text);
  }

  World world_;
  TrainSettings settings_;
  RunLayout layout_;
  RunInputs inputs_;
  SampleOrder order_;
  Engine engine_;
  LossFunction loss_;
  std::optional<Progress> progress_;
  std::optional<RunRecord> record_;
  std::int64_t skipped_in_a_row_ = 0;
};

}  // namespace

void train(const World& world, const TrainSettings& settings, bool on_terminal) {
  Trainer(world, settings, on_terminal).run();
}

}  // namespace stretto::detail
