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
#include "stretto/training/run/carried.hpp"
#include "stretto/training/run/engine_setup.hpp"
#include "stretto/training/run/inputs.hpp"
#include "stretto/training/run/progress.hpp"
#include "stretto/training/run/record.hpp"
#include "stretto/training/run/settings_file.hpp"
#include "stretto/training/run/utilisation.hpp"
#include "stretto/training/run/watcher.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// More than fp16 needs to halve its loss scale from the first value to the least.
constexpr std::int64_t most_skipped_in_a_row = 50;

double peak_rss_bytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * 1024;
}

double peak_gpu_bytes(const Device& device) {
  const std::optional<GpuFacts> gpu = gpu_facts(device);
  if (!gpu) return 0;
  const auto tensors =
      at::accelerator::getDeviceStats(static_cast<at::DeviceIndex>(device.index()));
  return static_cast<double>(gpu->peak_bytes + tensors.allocated_bytes.front().peak);
}

class Trainer {
 public:
  Trainer(const World& world, const TrainSettings& settings, bool on_terminal)
      : world_(world),
        settings_(settings),
        on_terminal_(on_terminal),
        watcher_(world, settings_, [this](std::string_view line) { progress_->say(line); }),
        layout_(layout_of(settings, world.size())),
        inputs_(open_inputs(settings)),
        order_(inputs_.training.count(),
               settings.no_shuffle ? std::nullopt : std::optional<std::uint64_t>(settings.seed)),
        engine_(make_engine()),
        checkpointer_(engine_,
                      checkpoint_options_for(settings, std::bind_front(&Trainer::hear, this))) {}

  void run() {
    std::int64_t step = carried_.restore(checkpointer_, settings_, inputs_.model,
                                         std::bind_front(&Trainer::hear, this));
    if (is_blank_ && step == 0)
      throw Error("the run's checkpoints went away while it was starting");
    announce(step);
    if (world_.rank() == 0) save_settings_file(settings_, world_.size());
    watcher_.open(inputs_.model.outline, step);
    const std::int64_t last = settings_.stop_at.value_or(settings_.steps);
    while (step < last) {
      StepMetrics metrics = train_step(++step);
      if (evaluates_at(step)) metrics.val_loss = evaluate(*inputs_.validation);
      // Before the step can be saved, so that no recovery ever leaves it out.
      if (record_) record_->stepped(metrics);
      if (progress_) progress_->stepped(metrics);
      watcher_.stepped(metrics, engine_);
      watcher_.enter(Activity::saving);
      if (has_diverged(metrics) || !checkpointer_.step()) return watcher_.close();
    }
    conclude(step);
  }

 private:
  Node& node() const { return WorldAccess::site(world_)->node(); }

  /// Completes the settings, too. Weights that are about to be restored are neither drawn nor read.
  Engine make_engine() {
    const std::optional<StoredChoices> stored =
        settings_.resume || node().restarts() > 0
            ? stored_choices(world_, checkpoint_options_for(settings_, {}))
            : std::nullopt;
    choices_ = choose_defaults(settings_, inputs_.model.outline, world_.size(), survey_gpus(world_),
                               stored);
    if (settings_.tf32 == true) at::globalContext().setAllowTF32CuBLAS(true);
    Blueprint model = blueprint_of(inputs_.model, settings_.seq_len);
    if (stored) model.initialisation = Initialisation::none;
    is_blank_ = stored.has_value();
    return {world_, model, optimizer_for(settings_), options_for(settings_, layout_)};
  }

  void hear(const CheckpointEvent& event) {
    if (!progress_) return early_events_.push_back(event);
    const auto& [kind, step, text] = event;
    if (kind == CheckpointEvent::Kind::saving) return record_->sync();
    if (kind == CheckpointEvent::Kind::warning) {
      fmt::print(stderr, "stretto: {}\n", text);
      if (record_) record_->warned(step, text);
      return;
    }
    const std::filesystem::path path = text;
    const std::string within_run = path.parent_path().filename() / path.filename();
    if (kind == CheckpointEvent::Kind::restored) {
      progress_->say(fmt::format("going on after step {}, from {}", step, shown(text)));
      if (record_) record_->restored(step, within_run);
    } else {
      progress_->say(fmt::format("saved step {} to {}", step, shown(text)));
      record_->saved(step, within_run);
    }
  }

  void conclude(std::int64_t step) {
    const bool is_finished = step == settings_.steps;
    const std::optional<Cadence>& cadence = settings_.checkpoint_every;
    const bool is_never = cadence && cadence->steps == 0 && cadence->seconds == 0;
    // The model first: on a disk with room for one, it is the smaller and the more wanted.
    if (is_finished && settings_.out) save(model_folder(*settings_.out));
    if (settings_.out && !(is_finished && is_never)) checkpointer_.save();
    watcher_.close();
    if (is_finished && settings_.generate > 0) generate();
    engine_.finish();
    if (record_) record_->ended(step);
  }

  void announce(std::int64_t done) {
    if (world_.rank() != 0) return;
    progress_.emplace(settings_, stdout, on_terminal_);
    if (settings_.out) record_.emplace(*settings_.out, done);
    const std::int64_t parameters = inputs_.model.outline.parameter_count();
    if (record_) record_->started(settings_, world_.size(), parameters);
    progress_->say(
        fmt::format("{}: {} parameters, {}", shown(settings_.model), fmt::group_digits(parameters),
                    inputs_.model.weights.empty() ? "initialised from the seed" : "loaded"));
    progress_->say(fmt::format(
        "{} on {} {} rank{}; {} of {} samples a step, in microbatches of {}",
        word_for(settings_.sharding), world_.size(), world_.device().is_cpu() ? "CPU" : "GPU",
        world_.size() == 1 ? "" : "s", settings_.global_batch,
        fmt::group_digits(inputs_.training.count()), *settings_.micro_batch));
    if (layout_.data_ranks() < world_.size()) {
      progress_->say(describe(layout_, inputs_.model.outline, settings_.seq_len));
    }
    if (node().restarts() == 0) {
      for (const std::string& line : choices_) progress_->say(line);
    }
    for (const CheckpointEvent& event : early_events_) hear(event);
    if (done == 0 && (settings_.resume || node().restarts() > 0)) {
      progress_->say("nothing is saved, so it starts at step 1");
    }
  }

  StepMetrics train_step(std::int64_t step) {
    watcher_.enter(Activity::passes);
    const Clock::time_point start = Clock::now();
    const Duration waited_before = WorldAccess::site(world_)->waited();
    const std::int64_t batch = settings_.global_batch;
    engine_.run(microbatches_of(inputs_.training, order_.slice(carried_.samples, batch),
                                *settings_.micro_batch, world_.device()),
                next_token_loss);
    watcher_.enter(Activity::update);
    const StepResult result = engine_.step();
    carried_.samples += batch;

    // Not the result's own figure, which would include the last evaluation.
    const Duration waited = WorldAccess::site(world_)->waited() - waited_before;
    const at::Tensor greatest = at::tensor(
        {to_seconds(waited), peak_rss_bytes(), peak_gpu_bytes(node().device())}, at::kDouble);
    world_.all_reduce(greatest, Reduction::max);
    const double seconds = to_seconds(Clock::now() - start);
    return {.step = step,
            .loss = result.loss,
            .grad_norm = result.grad_norm,
            .lr = result.lr,
            .step_seconds = seconds,
            .comm_wait_seconds = greatest[0].item<double>(),
            .peak_rss_bytes = greatest[1].item<std::int64_t>(),
            .peak_gpu_bytes = greatest[2].item<std::int64_t>(),
            .mfu = utilisation(inputs_.model.outline, settings_, node().device(),
                               world_.size() * seconds),
            .skipped = result.skipped};
  }

  // It stops rather than fails, because a restart would only come here again.
  bool has_diverged(const StepMetrics& metrics) {
    std::int64_t& skipped = carried_.skipped_in_a_row;
    skipped = metrics.skipped ? skipped + 1 : 0;
    if (skipped < most_skipped_in_a_row) return false;
    node().stopped(1, fmt::format("the run has diverged: the gradient was not finite in any of "
                                  "steps {} to {}; lower --lr",
                                  metrics.step - skipped + 1, metrics.step));
    return true;
  }

  bool evaluates_at(std::int64_t step) const {
    return inputs_.validation &&
           (step == settings_.steps || (settings_.eval_every && step % *settings_.eval_every == 0));
  }

  double evaluate(const Samples& samples) {
    watcher_.enter(Activity::evaluation);
    return mean_loss(engine_, samples, samples.count(), *settings_.micro_batch, world_.device());
  }

  void save(const std::filesystem::path& folder) {
    save_model(world_, engine_, inputs_.model, settings_.save_dtype, folder);
    if (record_) record_->saved(settings_.steps, folder.filename().native());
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
    watcher_.generated(text);
    if (!progress_) return;
    progress_->say("\nA sample of what the model writes:\n");
    progress_->quote(text);
  }

  World world_;
  TrainSettings settings_;
  bool on_terminal_;
  Watcher watcher_;
  RunLayout layout_;
  RunInputs inputs_;
  SampleOrder order_;
  /// The defaults that were chosen, and why.
  std::vector<std::string> choices_;
  /// The engine has no weights until they are restored.
  bool is_blank_ = false;
  Engine engine_;
  std::optional<Progress> progress_;
  std::optional<RunRecord> record_;
  /// Those from before there was a record to put them in.
  std::vector<CheckpointEvent> early_events_;
  Carried carried_;
  Checkpointer checkpointer_;
};

}  // namespace

void train(const World& world, const TrainSettings& settings, bool on_terminal) {
  Trainer(world, settings, on_terminal).run();
}

}  // namespace stretto::detail
