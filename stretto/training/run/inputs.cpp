#include "stretto/training/run/inputs.hpp"

#include <algorithm>
#include <filesystem>
#include <utility>

#include <fmt/format.h>

#include "stretto/runtime/error.hpp"
#include "stretto/training/data/data_files.hpp"
#include "stretto/training/data/demo_text.hpp"
#include "stretto/training/run/record.hpp"
#include "stretto/training/run/settings_file.hpp"

namespace stretto::detail {
namespace {

/// Reading all of a huge file would hold up the start. Ranks check the rest as they come to it.
constexpr std::int64_t tokens_checked_ahead = 16'000'000;

std::vector<std::filesystem::path> files_of(const std::vector<std::string>& places,
                                            const TrainSettings& settings,
                                            std::vector<std::filesystem::path> avoided) {
  if (settings.out) avoided.emplace_back(*settings.out);
  const bool is_text = settings.data_format == DataFormat::text;
  return find_files(places, {.preferred = is_text ? FileKind::text : FileKind::tokens,
                             .avoided = std::move(avoided)});
}

Samples open_samples(std::vector<std::filesystem::path> files, const TrainSettings& settings,
                     const ModelSource& model) {
  const Tokens first =
      files.empty() ? demo_tokens() : open_tokens(files.front(), settings.data_format);
  if (first.are_bytes && model.has_tokenizer && settings.data_format != DataFormat::text) {
    refuse(first.origin,
           fmt::format("is text, and {0} has a tokenizer whose tokens are not bytes; make tokens "
                       "with `stretto tokenize --model {0} TEXT... --out tokens.npy`, or pass "
                       "--data-format text to use bytes anyway",
                       shown(settings.model)));
  }
  const std::int64_t vocabulary = model.outline.vocabulary;
  return files.empty()
             ? Samples(first, settings.seq_len, vocabulary)
             : Samples(std::move(files), settings.data_format, settings.seq_len, vocabulary);
}

void print_remarks(const Samples& samples) {
  for (const std::string& remark : samples.remarks()) fmt::print(stderr, "stretto: {}\n", remark);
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

}  // namespace

RunInputs open_inputs(const TrainSettings& settings) {
  ModelSource model = open_model(settings.model, settings.dropout);
  if (settings.seq_len > model.outline.positions) {
    throw UsageError(fmt::format("--seq-len is {}, and {} has only {} positions", settings.seq_len,
                                 shown(settings.model), model.outline.positions));
  }
  auto held_out = files_of(settings.val_data, settings, {});
  Samples training = open_samples(files_of(settings.data, settings, held_out), settings, model);
  if (settings.data_samples && settings.data_samples != training.count()) {
    throw UsageError(
        fmt::format("--data has {} samples here and now, and had {} where and when the job began; "
                    "every host needs the same files",
                    training.count(), *settings.data_samples));
  }
  std::optional<Samples> validation;
  if (!held_out.empty()) validation = open_samples(std::move(held_out), settings, model);
  return {std::move(model), std::move(training), std::move(validation)};
}

TrainSettings checked(TrainSettings settings, int ranks) {
  settings.start_time = unix_time();
  check_values(settings);
  const RunInputs inputs = open_inputs(settings);
  check_layout(layout_of(settings, ranks), inputs.model.outline, settings.seq_len);
  if (settings.out) check_run_folder(*settings.out, settings.resume);
  if (settings.out) check_settings_file(*settings.out);
  if (settings.generate > 0) check_generation(settings, inputs);
  inputs.training.check_vocabulary(tokens_checked_ahead);
  if (inputs.validation) inputs.validation->check_vocabulary(tokens_checked_ahead);

  settings.data_samples = inputs.training.count();
  if (inputs.model.folder) settings.model = std::filesystem::absolute(*inputs.model.folder);
  if (settings.out) settings.out = std::filesystem::absolute(*settings.out);
  for (auto* places : {&settings.data, &settings.val_data}) {
    for (std::string& place : *places) place = std::filesystem::absolute(place);
  }
  // The paths have grown.
  check_values(settings);
  print_remarks(inputs.training);
  if (inputs.validation) print_remarks(*inputs.validation);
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

}  // namespace stretto::detail
