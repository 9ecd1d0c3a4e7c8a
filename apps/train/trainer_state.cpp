#include "apps/train/trainer_state.hpp"

#include <fmt/ranges.h>

#include "apps/settings/changes.hpp"
#include "apps/settings/saved_names.hpp"
#include "apps/train/engine_setup.hpp"
#include "stretto/training/checkpoints/stores/stores.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr const char* settings_name = "settings";
constexpr const char* micro_batch_name = "micro_batch";
constexpr const char* start_time_name = "start_time";

// The command has checked only its own host's folder, and a spare may join at any restart.
void expect_own_or_resumed(double start_time, const TrainSettings& settings) {
  if (start_time == settings.start_time || settings.resume) return;
  refuse(settings.out.value(),
         "already holds a run on another host; pass --resume, or choose another --out");
}

}  // namespace

std::optional<SavedRun> saved_run(const World& world, const TrainSettings& settings) {
  SavedRun run;
  SavedInputs& inputs = run.inputs;
  double start_time = 0;
  std::string pins;
  SavedState values(world);
  values.add(settings_name, text_at(inputs.settings));
  values.add(micro_batch_name, number_at(run.choices.micro_batch));
  values.add(start_time_name, number_at(start_time));
  values.add(saved_config_name, text_at(inputs.pins.model.config));
  values.add(saved_source_name, text_at(inputs.pins.model.folder));
  values.add(saved_inputs_name, optional_value(text_at(pins)));
  const std::optional<Loaded> loaded =
      Stores(world, checkpoint_options_for(settings, {})).load_newest(values);
  if (!loaded) return std::nullopt;
  expect_own_or_resumed(start_time, settings);
  run.is_own = start_time == settings.start_time;
  inputs.is_pinned = !pins.empty();
  if (inputs.is_pinned) parse_pins(pins, loaded->source, inputs.pins);
  const JsonObject stored = JsonObject::parse(inputs.settings, loaded->source);
  for (const auto& [word, precision] : words_for(Precision{})) {
    if (word == stored.string("precision")) run.choices.precision = precision;
  }
  run.choices.tf32 = stored.is_set("tf32");
  return run;
}

std::int64_t TrainerState::restore(Checkpointer& checkpointer, const TrainSettings& settings,
                                   const Pins& pins,
                                   const std::function<void(const CheckpointEvent&)>& report) {
  checkpointer.add("samples", samples);
  checkpointer.add(micro_batch_name, micro_batch_);
  checkpointer.add("skipped_in_a_row", divergence.skipped_in_a_row);
  checkpointer.add(start_time_name, start_time_);
  checkpointer.add(settings_name, settings_);
  checkpointer.add(saved_config_name, config_);
  checkpointer.add(saved_source_name, source_);
  CheckpointerAccess::add(checkpointer, saved_inputs_name, optional_value(text_at(inputs_)));
  CheckpointerAccess::add(checkpointer, "unsound_in_a_row",
                          optional_value(number_at(divergence.unsound_in_a_row)));
  CheckpointerAccess::add(checkpointer, "loss_limit",
                          optional_value(number_at(divergence.loss_limit)));
  const std::int64_t done = checkpointer.restore();

  if (done > 0) expect_own_or_resumed(start_time_, settings);
  if (done > settings.steps) {
    throw UsageError(fmt::format("--steps is {}, and the run has done {}", settings.steps, done));
  }
  start_time_ = settings.start_time;
  micro_batch_ = settings.micro_batch.value();
  source_ = pins.model.folder;
  inputs_ = format_pins(pins);
  const std::string saved_settings = std::exchange(settings_, settings_json(settings));
  const std::string saved_config = std::exchange(config_, pins.model.config);
  if (done == 0) return done;

  std::vector<std::string> changes = changed_settings(saved_settings, settings_);
  std::ranges::move(changed_config(saved_config, config_), std::back_inserter(changes));
  if (!changes.empty()) {
    report({CheckpointEvent::Kind::warning, done,
            fmt::format("this resume changes {}", fmt::join(changes, ", "))});
  }
  return done;
}

}  // namespace stretto::detail::inline apps
