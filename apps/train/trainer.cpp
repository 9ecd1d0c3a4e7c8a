#include "apps/train/trainer.hpp"

#include <chrono>
#include <cmath>
#include <optional>

#include <fmt/format.h>
#include <sys/resource.h>
#include <torch/types.h>

#include "apps/models/language_model.hpp"
#include "apps/models/save.hpp"
#include "apps/settings/inputs.hpp"
#include "apps/settings/record.hpp"
#include "apps/settings/settings_file.hpp"
#include "apps/train/engine_setup.hpp"
#include "apps/train/progress.hpp"
#include "apps/train/run_logger.hpp"
#include "apps/train/trainer_state.hpp"
#include "apps/train/utilisation.hpp"
#include "stretto/strategies/engine.hpp"
#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/training/checkpoints/stores/saved_state.hpp"
#include "stretto/training/data/batches.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline apps {
namespace {

using Clock = std::chrono::steady_clock;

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

// Under another launcher each rank has read its own flags, and only the first one's host need have
// the run's settings.toml. Their paths may differ.
TrainSettings as_on_first_rank(const World& world, const TrainSettings& own) {
  if (!own.resume) return own;
  TrainSettings settings = from_first_rank(world, own);
  settings.model = own.model;
  settings.data = own.data;
  settings.out = own.out;
  if (!own.val_data.empty()) settings.val_data = own.val_data;
  return settings;
}

bool is_whole(const std::filesystem::path& weights) try {
  return !read_safetensors(weights).empty();
} catch (const UsageError&) {
  return false;
}

std::string cadence_text(const Cadence& cadence) {
  if (cadence.steps > 0) return fmt::format("every {} steps", cadence.steps);
  if (cadence.seconds == 0) return "only if the run stops early";
  return std::fmod(cadence.seconds, 60) == 0 ? fmt::format("every {:g} min", cadence.seconds / 60)
                                             : fmt::format("every {:g} s", cadence.seconds);
}

class Trainer {
 public:
  Trainer(const World& world, const TrainSettings& settings, bool on_terminal)
      : world_(world),
        settings_(as_on_first_rank(world, settings)),
        on_terminal_(on_terminal),
        logger_(world, settings_, [this](std::string_view line) { progress_->say(line); }),
        layout_(layout_of(settings_, world.size())),
        saved_(settings_.resume || runtime().restarts() > 0 ? saved_run(world, settings_)
                                                            : std::nullopt),
        inputs_(agree_on_inputs(world, settings_, saved_)),
        order_(inputs_.training.count(),
               settings_.no_shuffle ? std::nullopt : std::optional<std::uint64_t>(settings_.seed)),
        engine_(make_engine()),
        checkpointer_(engine_,
                      checkpoint_options_for(
                          settings_, std::bind_front(&Trainer::on_checkpoint_event, this))) {}

  void run() {
    std::int64_t step =
        trainer_state_.restore(checkpointer_, settings_, inputs_.pins,
                               std::bind_front(&Trainer::on_checkpoint_event, this));
    if (saved_ && step == 0) throw Error("the run's checkpoints went away while it was starting");
    check_earlier_starts(step);
    print_opening(step);
    if (world_.rank() == 0) save_settings_file(settings_, world_.size());
    logger_.open(inputs_.model.outline, step);
    const std::int64_t last = settings_.stop_at.value_or(settings_.steps);
    if (step < last) load_batch();
    learn_of_bad_data();
    while (step < last && !bad_data_) {
      StepMetrics metrics;
      try {
        metrics = train_step(++step, last);
      } catch (const OverBudget& error) {
        return stop(error.what());
      }
      if (evaluates_at(step)) {
        logger_.enter(Activity::evaluation);
        metrics.val_loss = evaluate(*inputs_.validation, inputs_.validation->count());
      }
      // Record the step before it can be saved, so that no recovery ever leaves it out of the
      // record.
      if (record_) record_->stepped(metrics);
      if (progress_) progress_->stepped(metrics);
      logger_.stepped(metrics, engine_);
      logger_.enter(Activity::saving);
      Divergence& divergence = trainer_state_.divergence;
      divergence.stepped(metrics, settings_.precision == Precision::fp16,
                         inputs_.model.outline.vocabulary);
      if (const auto why = divergence.midway(step)) return stop_diverged(step, *why);
      CheckpointerAccess::set_sound(checkpointer_, divergence.is_sound());
      if (!checkpointer_.step()) return logger_.close();
    }
    finish_run(step);
  }

 private:
  RankRuntime& runtime() const { return WorldAccess::rank_context(world_)->runtime(); }

  /// It also fills in the settings' defaults. Weights that are about to be restored are neither
  /// drawn nor read.
  Engine make_engine() {
    settings_.data_samples = inputs_.training.count();
    choices_ = choose_defaults(
        settings_, inputs_.model.outline, world_.size(), gather_gpu_facts(world_),
        saved_ ? std::optional(saved_->choices) : std::nullopt, runtime().most_ranks());
    if (settings_.tf32 == true) at::globalContext().setAllowTF32CuBLAS(true);
    Blueprint model = blueprint_of(inputs_.model, settings_.seq_len);
    if (saved_) model.initialisation = Initialisation::none;
    EngineOptions options = options_for(settings_, layout_);
    options.report = [this](const std::string& line) {
      progress_->say(line);
      if (record_) record_->chose(line);
    };
    return {world_, model, optimizer_for(settings_), options};
  }

  void on_checkpoint_event(const CheckpointEvent& event) {
    if (!progress_) return early_events_.push_back(event);
    const auto& [kind, step, text] = event;
    if (kind == CheckpointEvent::Kind::saving) return record_->sync();
    if (kind == CheckpointEvent::Kind::warning || kind == CheckpointEvent::Kind::suspect) {
      warn(text);
      if (record_ && kind == CheckpointEvent::Kind::suspect) record_->suspected(step);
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

  /// Checks what earlier starts have left in the run's folder, and whether the model has been
  /// exported already.
  void check_earlier_starts(std::int64_t done) {
    if (!settings_.out || (!settings_.resume && runtime().restarts() == 0)) return;
    refuse_on_every_rank(world_, [&] {
      if (world_.rank() != 0) return;
      if (done == 0) return check_fresh_start(*settings_.out);
      // The user may have edited model/ since.
      const JsonObject before = JsonObject::parse(saved_.value().inputs.settings, "");
      is_exported_ = done == settings_.steps && !settings_.change_inputs &&
                     read_history(*settings_.out).exported_step == done &&
                     before.string("save_dtype") == word_for(settings_.save_dtype) &&
                     is_whole(model_folder(*settings_.out) / "model.safetensors");
    });
    is_exported_ = from_first_rank(world_, is_exported_);
  }

  void finish_run(std::int64_t step) {
    logger_.enter(Activity::other);
    // No step has computed a loss with the final weights, so check them on one batch.
    const std::int64_t probed =
        std::min(inputs_.training.count(), *settings_.micro_batch * layout_.data_ranks());
    const auto loss = bad_data_ ? std::nullopt : evaluate(inputs_.training, probed);
    if (loss) {
      if (const auto why = trainer_state_.divergence.at_end(step, *loss))
        return stop_diverged(step, *why);
    }
    logger_.enter(Activity::saving);
    if (bad_data_) return stop_for_bad_data(step);

    const bool is_finished = step == settings_.steps;
    const Cadence cadence = settings_.checkpoint_every.value_or(Cadence{});
    const bool is_never = cadence.steps == 0 && cadence.seconds == 0;
    // The model is saved before the checkpoint: if the disk has room for only one, the model is the
    // smaller and the more wanted.
    std::optional<std::string> problem;
    if (is_finished && settings_.out && !is_exported_) {
      problem = attempt([&] { save(model_folder(*settings_.out)); });
    }
    if (settings_.out && (problem || !is_finished || !is_never)) {
      const auto second = attempt([&] { checkpointer_.save(); });
      if (!problem) problem = second;
    }
    if (problem) return stop(*problem);
    if (const auto stable_step = CheckpointerAccess::last_stable_step(checkpointer_);
        progress_ && stable_step + 1 < step) {
      progress_->say(fmt::format(
          "the loss or its gradient has been far above its best since step {}; see --lr",
          stable_step + 1));
    }
    logger_.close();
    if (is_finished && settings_.generate > 0) generate();
    engine_.finish();
    if (record_) record_->ended(step);
  }

  /// Returns a failure to save that no restart would mend.
  static std::optional<std::string> attempt(const std::function<void()>& save) try {
    save();
    return std::nullopt;
  } catch (const FileError& error) {
    if (!error.is_disk_full() && error.cause() != EFBIG && error.cause() != ERANGE) throw;
    return error.what();
  }

  // It stops rather than fails, because a restart would only come here again.
  void stop(const std::string& why) {
    if (record_) record_->sync();
    runtime().stopped(1, why);
    logger_.close();
  }

  void stop_diverged(std::int64_t step, const std::string& why) {
    const std::int64_t last_good =
        CheckpointerAccess::discard_after(checkpointer_, trainer_state_.divergence.last_good(step));
    if (record_) record_->diverged(last_good);
    stop(fmt::format("the run has diverged: {}; lower --lr", why));
  }

  void stop_for_bad_data(std::int64_t step) {
    if (!settings_.out || step == 0) return stop(bad_data_.value());
    const auto problem = attempt([&] { checkpointer_.save(); });
    stop(fmt::format("{}; {}", bad_data_.value(),
                     problem.value_or(fmt::format(
                         "step {} is saved: bring the file back and --resume, or mend it and add "
                         "--change-inputs",
                         step))));
  }

  /// The next step's samples are read before it begins, so that a bad one leaves no half of a step.
  void load_batch() {
    next_batch_ =
        preloaded(microbatches_of(inputs_.training,
                                  order_.slice(trainer_state_.samples, settings_.global_batch),
                                  *settings_.micro_batch, world_.device(), bad_data_),
                  engine_.mesh(), bad_data_);
  }

  void learn_of_bad_data() {
    try {
      refuse_if_any(world_, bad_data_);
    } catch (const UsageError& error) {
      bad_data_ = error.what();
    }
  }

  void print_opening(std::int64_t done) {
    if (world_.rank() != 0) return;
    progress_.emplace(settings_, stdout, on_terminal_);
    if (settings_.out) record_.emplace(*settings_.out, done);
    const std::int64_t parameters = inputs_.model.outline.parameter_count();
    if (record_) record_->started(settings_, world_.size(), parameters);
    progress_->say(
        fmt::format("{}: {} parameters, {}", shown(settings_.model), fmt::group_digits(parameters),
                    inputs_.pins.model.weights == 0 ? "initialised from the seed" : "loaded"));
    progress_->say(fmt::format(
        "{} on {} {} rank{}; {} of {} samples a step, in microbatches of {}",
        word_for(settings_.sharding), world_.size(), world_.device().is_cpu() ? "CPU" : "GPU",
        world_.size() == 1 ? "" : "s", settings_.global_batch,
        fmt::group_digits(inputs_.training.count()), *settings_.micro_batch));
    if (layout_.data_ranks() < world_.size()) {
      progress_->say(describe(layout_, inputs_.model.outline, settings_.seq_len));
    }
    if (runtime().restarts() == 0) {
      for (const std::string& line : choices_) progress_->say(line);
      if (const auto& cadence = settings_.checkpoint_every) {
        progress_->say(
            fmt::format("checkpoints: {}, keeping {}", cadence_text(*cadence), settings_.keep));
      }
    }
    for (const CheckpointEvent& event : early_events_) on_checkpoint_event(event);
    if (done == 0 && (settings_.resume || runtime().restarts() > 0)) {
      progress_->say("nothing is saved, so it starts at step 1");
    }
  }

  StepMetrics train_step(std::int64_t step, std::int64_t last) {
    logger_.enter(Activity::passes);
    const Clock::time_point start = Clock::now();
    const Duration waited_before = WorldAccess::rank_context(world_)->waited();
    engine_.run(std::exchange(next_batch_, {}), next_token_loss);
    logger_.enter(Activity::update);
    const StepResult result = engine_.step();
    trainer_state_.samples += settings_.global_batch;
    if (step < last) load_batch();

    // The wait time in `result` is not used, since it would include the last evaluation.
    const Duration waited = WorldAccess::rank_context(world_)->waited() - waited_before;
    const at::Tensor greatest =
        at::tensor({to_seconds(waited), peak_rss_bytes(), peak_gpu_bytes(runtime().device()),
                    bad_data_ ? 1. : 0.},
                   at::kDouble);
    world_.all_reduce(greatest, Reduction::max);
    if (greatest[3].item<double>() != 0) learn_of_bad_data();
    const double seconds = to_seconds(Clock::now() - start);
    return {.step = step,
            .loss = result.loss,
            .grad_norm = result.grad_norm,
            .lr = result.lr,
            .step_seconds = seconds,
            .comm_wait_seconds = greatest[0].item<double>(),
            .peak_rss_bytes = greatest[1].item<std::int64_t>(),
            .peak_gpu_bytes = greatest[2].item<std::int64_t>(),
            .mfu = utilisation(inputs_.model.outline, settings_, runtime().device(),
                               world_.size() * seconds),
            .skipped = result.skipped};
  }

  bool evaluates_at(std::int64_t step) const {
    return inputs_.validation &&
           (step == settings_.steps || (settings_.eval_every && step % *settings_.eval_every == 0));
  }

  /// Nothing if the data is bad.
  std::optional<double> evaluate(const Samples& samples, std::int64_t count) try {
    return mean_loss(world_, engine_, samples, count, *settings_.micro_batch);
  } catch (const UsageError& error) {
    bad_data_ = error.what();
    return std::nullopt;
  }

  void save(const std::filesystem::path& folder) {
    CheckpointerAccess::wait_for_room(checkpointer_, [&] {
      save_model(world_, engine_, inputs_.model, settings_.save_dtype, folder);
    });
    if (record_) record_->saved(settings_.steps, folder.filename().native());
    if (progress_) progress_->say("saved the model to " + shown(folder.native()));
  }

  // Every rank takes part in generating, so that none sits in a wait that grows with the text's
  // length.
  void generate() {
    const std::string text =
        generate_text(engine_, world_.device(),
                      {.prompt = settings_.prompt,
                       .bytes = settings_.generate,
                       .context = settings_.seq_len,
                       .length_multiple = settings_.sequence_parallel ? settings_.tensor : 1,
                       .temperature = settings_.temperature,
                       .seed = static_cast<std::uint64_t>(settings_.seed)});
    logger_.generated(text);
    if (!progress_) return;
    progress_->say("\nA sample of what the model writes:\n");
    progress_->quote(text);
  }

  World world_;
  TrainSettings settings_;
  bool on_terminal_;
  RunLogger logger_;
  RunLayout layout_;
  /// If there is a saved run, the engine has no weights until they are restored.
  std::optional<SavedRun> saved_;
  RunInputs inputs_;
  SampleOrder order_;
  /// The defaults that were chosen, and why.
  std::vector<std::string> choices_;
  Engine engine_;
  std::optional<Progress> progress_;
  std::optional<RunRecord> record_;
  /// The events that came before there was a record to put them in.
  std::vector<CheckpointEvent> early_events_;
  Microbatches next_batch_;
  /// Why some rank cannot read a sample.
  std::optional<std::string> bad_data_;
  /// model/ has the last step's weights already.
  bool is_exported_ = false;
  TrainerState trainer_state_;
  Checkpointer checkpointer_;
};

}  // namespace

void train(const World& world, const TrainSettings& settings, bool on_terminal) {
  Trainer(world, settings, on_terminal).run();
}

}  // namespace stretto::detail::inline apps
