#include "apps/settings/inputs.hpp"

#include <algorithm>
#include <filesystem>
#include <utility>

#include <fmt/format.h>

#include "apps/settings/demo_text.hpp"
#include "apps/settings/record.hpp"
#include "apps/settings/settings_file.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/types.hpp"
#include "stretto/training/checkpoints/timing.hpp"

namespace stretto::detail::inline apps {
namespace {

/// Reading all of a huge file would hold up the start. Ranks check the rest as they come to it.
constexpr std::int64_t tokens_checked_ahead = 16'000'000;

Samples open_samples(const PinnedData& data, const TrainSettings& settings,
                     const ModelSource& model) {
  std::vector<PinnedReader> files(data.files.begin(), data.files.end());
  if (files.empty()) files.push_back(demo_text());
  return {std::move(files), settings.seq_len, model.outline.vocabulary};
}

void check_generation(const TrainSettings& settings, const RunInputs& inputs) {
  if (!inputs.training.are_bytes()) {
    throw UsageError("--generate needs a model whose tokens are bytes, and --data is not text");
  }
  for (const char letter : settings.prompt) {
    const int byte = static_cast<unsigned char>(letter);
    if (byte >= inputs.model.outline.vocabulary) {
      throw UsageError(fmt::format("--prompt has byte {}, outside the model's vocabulary of {}",
                                   byte, inputs.model.outline.vocabulary));
    }
  }
}

// Returns what is odd about the data.
std::vector<std::string> check_new_inputs(const TrainSettings& settings, int ranks) {
  std::vector<std::string> remarks;
  ModelSource model = open_model(settings.model, settings.dropout);
  Pins pins = pin_inputs(settings, model, remarks);
  const RunInputs inputs = open_inputs(settings, std::move(pins), std::move(model));
  check_inputs(settings, inputs, ranks);
  const auto check = [&](const Samples& samples) {
    samples.check_vocabulary(tokens_checked_ahead);
    if (samples.remark()) remarks.push_back(*samples.remark());
  };
  check(inputs.training);
  if (inputs.validation) check(*inputs.validation);
  return remarks;
}

}  // namespace

RunInputs open_inputs(const TrainSettings& settings, Pins pins, ModelSource model) {
  if (settings.seq_len > model.outline.positions) {
    throw UsageError(fmt::format("--seq-len is {}, and {} has only {} positions", settings.seq_len,
                                 shown(settings.model), model.outline.positions));
  }
  if (pins.training.files.empty() && has_tokenizer(pins.model.sidecars) &&
      settings.data_format != DataFormat::text) {
    refuse(settings.model,
           "has a tokenizer, and the demo's text is bytes; give it tokens in --data");
  }
  model.sidecars = pins.model.sidecars;
  Samples training = open_samples(pins.training, settings, model);
  std::optional<Samples> validation;
  if (!pins.validation.files.empty()) validation = open_samples(pins.validation, settings, model);
  return {std::move(pins), std::move(model), std::move(training), std::move(validation)};
}

void check_inputs(const TrainSettings& settings, const RunInputs& inputs, int ranks) {
  check_layout(layout_of(settings, ranks), inputs.model.outline, settings.seq_len);
  if (settings.generate > 0) check_generation(settings, inputs);
}

TrainSettings checked(TrainSettings settings, int ranks) {
  settings.start_time = unix_time();
  check_values(settings);
  std::vector<std::string> remarks;
  if (!settings.resume || !has_saved(*settings.out)) remarks = check_new_inputs(settings, ranks);
  if (settings.out) {
    check_run_folder(*settings.out, settings.resume);
    check_settings_file(*settings.out);
    settings.out = std::filesystem::absolute(*settings.out);
    if (!settings.checkpoint_every)
      settings.checkpoint_every = Cadence{.seconds = usual_checkpoint_interval.count()};
  }
  try {
    const ModelSource model = open_model(settings.model, settings.dropout);
    if (model.folder) settings.model = std::filesystem::absolute(*model.folder);
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): a saved run may not need it.
  }
  for (auto* places : {&settings.data, &settings.val_data}) {
    for (std::string& place : *places) place = std::filesystem::absolute(place);
  }
  // The paths have grown.
  check_values(settings);
  for (const std::string& remark : remarks) warn(remark);
  return settings;
}

RunLayout layout_of(const TrainSettings& settings, int ranks) {
  return {.ranks = ranks,
          .pipeline = {.ranks = settings.pipeline,
                       .schedule = settings.schedule,
                       .chunks = settings.chunks.value_or(PipelineOptions().chunks),
                       .blocks_per_stage = settings.stages},
          .tensor = {.ranks = settings.tensor, .splits_sequence = settings.sequence_parallel},
          .shard_group = settings.shard_group.value_or(0)};
}

}  // namespace stretto::detail::inline apps
