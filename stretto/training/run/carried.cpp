#include "stretto/training/run/carried.hpp"

#include <fmt/ranges.h>

#include "stretto/training/checkpoints/stores.hpp"
#include "stretto/training/run/changes.hpp"
#include "stretto/training/run/saved_names.hpp"

namespace stretto::detail {
namespace {

constexpr const char* settings_name = "settings";
constexpr const char* micro_batch_name = "micro_batch";

}  // namespace

std::optional<StoredChoices> stored_choices(const World& world, const CheckpointOptions& options) {
  StoredChoices stored;
  std::string text;
  SavedState values(world);
  values.add(settings_name, text_at(text));
  values.add(micro_batch_name, number_at(stored.micro_batch));
  const std::optional<Loaded> loaded = Stores(world, options).load_newest(values);
  if (!loaded) return std::nullopt;
  const JsonObject settings = JsonObject::parse(text, loaded->source);
  for (const auto& [word, precision] : words_for(Precision{})) {
    if (word == settings.string("precision")) stored.precision = precision;
  }
  stored.tf32 = settings.is_set("tf32");
  return stored;
}

std::int64_t Carried::restore(Checkpointer& checkpointer, const TrainSettings& settings,
                              const ModelSource& model,
                              const std::function<void(const CheckpointEvent&)>& report) {
  checkpointer.add("samples", samples);
  checkpointer.add(micro_batch_name, micro_batch_);
  checkpointer.add("skipped_in_a_row", skipped_in_a_row);
  checkpointer.add("start_time", start_time_);
  checkpointer.add(settings_name, settings_);
  checkpointer.add(saved_config_name, config_);
  checkpointer.add(saved_source_name, source_);
  const std::int64_t done = checkpointer.restore();

  // The command has checked only its own host's folder, and a spare may join at any restart.
  const bool is_from_another_job =
      std::exchange(start_time_, settings.start_time) != settings.start_time;
  if (done > 0 && is_from_another_job && !settings.resume) {
    refuse(*settings.out,
           "already holds a run on another host; pass --resume, or choose another --out");
  }
  if (done > settings.steps) {
    throw UsageError(fmt::format("--steps is {}, and the run has done {}", settings.steps, done));
  }
  micro_batch_ = settings.micro_batch.value();
  source_ = model.folder.value_or("");
  const std::string saved_settings = std::exchange(settings_, settings_json(settings));
  const std::string saved_config = std::exchange(config_, config_to_save(model).dump());
  if (done == 0) return done;

  std::vector<std::string> changes = changed_settings(saved_settings, settings_);
  std::ranges::move(changed_config(saved_config, config_), std::back_inserter(changes));
  if (!changes.empty()) {
    report({CheckpointEvent::Kind::warning, done,
            fmt::format("this resume changes {}", fmt::join(changes, ", "))});
  }
  return done;
}

}  // namespace stretto::detail
