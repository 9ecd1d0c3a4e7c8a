// Everything that decides a training run, as plain data. The command checks it once, and hands the
// same bytes to every rank. A field is named as its flag is, which lets --config read them back.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stretto/runtime/device.hpp"
#include "stretto/runtime/support/json_text.hpp"
#include "stretto/strategies/modes.hpp"
#include "stretto/strategies/optimizer_settings.hpp"
#include "stretto/training/data/tokens.hpp"

namespace stretto::detail::inline apps {

constexpr std::int64_t max_batch = 10'000'000;

enum class OptimizerKind { adamw, sgd, muon };

struct TimeSpan {
  double seconds = 0;
};

struct ByteSize {
  double bytes = 0;
};

/// By steps or by time. With neither, it is never.
struct Cadence {
  std::int64_t steps = 0;
  double seconds = 0;
};

struct TrainSettings {
  std::string model;
  /// Files, folders and patterns. Without any, the text that is built in for the demo.
  std::vector<std::string> data;
  std::vector<std::string> val_data;
  DataFormat data_format = DataFormat::automatic;
  /// The ranks fill it in, for the record.
  std::optional<std::int64_t> data_samples;
  std::int64_t steps = 0;
  std::int64_t seq_len = 0;
  std::int64_t global_batch = 0;
  std::optional<std::int64_t> micro_batch;
  std::optional<double> dropout;
  Sharding sharding = Sharding::fsdp;
  /// Of one rank, for automatic sharding.
  std::optional<ByteSize> memory;
  Wire wire = Wire::fp32;
  bool reproducible = false;
  std::optional<int> repeat_every;
  std::optional<int> shard_group;
  int pipeline = 1;
  PipelineSchedule schedule = PipelineSchedule::one_f_one_b;
  std::optional<int> chunks;
  std::vector<int> stages;
  int tensor = 1;
  bool sequence_parallel = false;
  /// Without these and `micro_batch`, the ranks choose: see defaults.hpp.
  std::optional<Precision> precision;
  std::optional<bool> tf32;
  bool recompute = false;
  bool offload = false;
  DeviceChoice device = DeviceChoice::automatic;
  /// Of one rank's device. Without it, it follows from the GPU's name, if that is known.
  std::optional<double> peak_tflops;

  OptimizerKind optimizer = OptimizerKind::adamw;
  double lr = 3e-4;
  double min_lr = 0;
  std::int64_t warmup = 0;
  Decay lr_schedule = Decay::constant;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double momentum = 0;
  double weight_decay = 0.1;
  double clip = 1;
  std::int64_t seed = 0;
  bool no_shuffle = false;

  /// Without it, nothing is written.
  std::optional<std::string> out;
  Precision save_dtype = Precision::fp32;
  std::optional<std::int64_t> eval_every;
  /// With `out`, checked() fills it in.
  std::optional<Cadence> checkpoint_every;
  int keep = 2;
  bool resume = false;
  bool change_inputs = false;
  std::optional<std::int64_t> stop_at;
  std::optional<TimeSpan> time_limit;
  /// When the command began, in Unix time. The time limit counts from it.
  double start_time = 0;
  std::int64_t generate = 0;
  std::string prompt = "\n";
  double temperature = 0.8;
  /// Without it, it follows from the number of steps. 0 is never.
  std::optional<std::int64_t> histogram_every;
  bool trace = false;
  std::int64_t trace_steps = 20;
};

/// How many numbers the optimizer keeps for each parameter. Muon keeps one for a matrix, and needs
/// room for another in its step.
inline int moments_of(const TrainSettings& settings) {
  if (settings.optimizer != OptimizerKind::sgd) return 2;
  return settings.momentum > 0 ? 1 : 0;
}

/// That of a new run, on devices that have bf16 or not. Asking for TF32 asks for fp32.
inline Precision precision_for(const TrainSettings& settings, bool has_bf16) {
  return settings.precision.value_or(has_bf16 && settings.tf32 != true ? Precision::bf16
                                                                       : Precision::fp32);
}

/// The words that users type for the values of an enum. A value's first word is its own, and any
/// others are aliases.
template <class Enum>
using Words = std::vector<std::pair<std::string_view, Enum>>;

Words<DataFormat> words_for(DataFormat);
Words<Sharding> words_for(Sharding);
Words<Wire> words_for(Wire);
Words<PipelineSchedule> words_for(PipelineSchedule);
Words<DeviceChoice> words_for(DeviceChoice);
Words<OptimizerKind> words_for(OptimizerKind);
Words<Decay> words_for(Decay);
Words<Precision> words_for(Precision);

template <class Enum>
std::string_view word_for(Enum value) {
  for (const auto& [word, meaning] : words_for(value)) {
    if (meaning == value) return word;
  }
  return {};
}

/// Reads "90s", "20m", "1h30m", "2d", or Slurm's "1-12:00:00" and "4:00:00". Nothing for anything
/// else, and beyond ten years.
std::optional<TimeSpan> parse_time_span(std::string_view text);

/// Throws a UsageError for a value that no run could have. It looks at no file.
void check_values(const TrainSettings& settings);

/// An object with each field's value in the form that --config reads.
Json settings_values(const TrainSettings& settings);
/// The same as text, for the record.
std::string settings_json(const TrainSettings& settings);

/// As one argument of JSON for the rank program, in which paths and numbers stay exact.
std::string encode_settings(const TrainSettings& settings);
/// Throws a UsageError for anything that encode_settings of this version did not make.
TrainSettings decode_settings(std::string_view argument);

}  // namespace stretto::detail::inline apps
