#include "apps/settings/settings.hpp"

#include <charconv>
#include <cmath>
#include <type_traits>

#include <boost/pfr/core.hpp>
#include <boost/pfr/core_name.hpp>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline apps {
namespace {

// Times max_batch it is the number of samples in a run, which fits 63 bits.
constexpr std::int64_t max_steps = 1'000'000'000;
constexpr std::int64_t max_ranks_together = 1 << 16;
constexpr std::int64_t max_chunks = 1024;
constexpr std::int64_t max_generated_bytes = 1'000'000;
constexpr std::size_t max_prompt_bytes = 10'000;
/// The settings reach a rank as one argument, and Linux limits that to 128 KiB.
constexpr std::size_t max_listed_bytes = 24'000;

void check_count(std::string_view flag, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least || value > most) {
    throw UsageError(fmt::format("{} is {}: it must be {} to {}", flag, value, least, most));
  }
}

void check_amount(std::string_view flag, double value) {
  if (!std::isfinite(value) || value < 0) {
    throw UsageError(fmt::format("{} is {}: it must be finite and at least 0", flag, value));
  }
}

void check_fraction(std::string_view flag, double value) {
  if (std::isnan(value) || value < 0 || value >= 1) {
    throw UsageError(fmt::format("{} is {}: it must be at least 0 and less than 1", flag, value));
  }
}

void check_not_empty(std::string_view flag, const std::optional<std::string>& value) {
  if (value && value->empty()) throw UsageError(fmt::format("{} is empty", flag));
}

void check_paths(std::string_view flag, const std::vector<std::string>& paths) {
  std::size_t bytes = 0;
  for (const std::string& path : paths) {
    check_not_empty(flag, path);
    bytes += path.size() + sizeof(std::size_t);
  }
  if (bytes > max_listed_bytes) {
    throw UsageError(
        fmt::format("{} lists {} paths, which is too many; give their folder, or put "
                    "the pattern in quotes",
                    flag, paths.size()));
  }
}

template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;

/// Calls `visit` with the name of each field of a struct, and the field.
template <class Struct, class Visit>
void for_each_named_field(Struct& fields, Visit visit) {
  constexpr auto names = boost::pfr::names_as_array<std::remove_const_t<Struct>>();
  boost::pfr::for_each_field(
      fields, [&](auto& field, std::size_t index) { visit(names.at(index), field); });
}

/// A setting as a user would write it.
template <class T>
Json readable(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return word_for(value);
  } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
    if (value.empty()) return nullptr;
    return value.size() == 1 ? Json(value.front()) : Json(value);
  } else if constexpr (std::is_same_v<T, TimeSpan>) {
    return fmt::format("{}s", value.seconds);
  } else if constexpr (std::is_same_v<T, ByteSize>) {
    return fmt::format("{}MiB", value.bytes / (1 << 20));
  } else if constexpr (std::is_same_v<T, Cadence>) {
    if (value.steps > 0) return value.steps;
    return value.seconds > 0 ? readable(TimeSpan{value.seconds}) : Json("never");
  } else if constexpr (Optional<T>) {
    return value ? readable(*value) : Json();
  } else {
    return value;
  }
}

// A JSON string is UTF-8, but a path or a prompt may hold any bytes. So each byte that is not
// printable ASCII travels as the letter U+0100 + byte. No byte then takes more than two.
std::string escape_bytes(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    const bool is_plain = byte >= 0x20 && byte < 0x80;
    if (!is_plain) text += static_cast<char>(0xc4 | byte >> 6);
    text += static_cast<char>(is_plain ? byte : 0x80 | (byte & 0x3f));
  }
  return text;
}

std::string unescape_bytes(const std::string& text) {
  std::string bytes;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto lead = static_cast<unsigned char>(text[at]);
    bytes += static_cast<char>(lead < 0x80 ? lead : lead << 6 | (text[++at] & 0x3f));
  }
  return bytes;
}

/// A setting in a form that decode() reads back exactly.
template <class T>
Json encode(const T& value) {
  Json json;
  if constexpr (std::is_same_v<T, std::string>) {
    json = escape_bytes(value);
  } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
    for (const std::string& each : value) json.push_back(encode(each));
  } else if constexpr (Optional<T>) {
    if (value) json = encode(*value);
  } else if constexpr (std::is_aggregate_v<T>) {
    for_each_named_field(value, [&](auto name, auto& field) { json[name] = encode(field); });
  } else {
    json = value;
  }
  return json;
}

template <class T>
void decode(const Json& json, T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    value = unescape_bytes(json.get<std::string>());
  } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
    for (const Json& each : json) decode(each, value.emplace_back());
  } else if constexpr (Optional<T>) {
    if (!json.is_null()) decode(json, value.emplace());
  } else if constexpr (std::is_aggregate_v<T>) {
    for_each_named_field(value, [&](auto name, auto& field) { decode(json.at(name), field); });
  } else {
    json.get_to(value);
  }
}

}  // namespace

Words<DataFormat> words_for(DataFormat) {
  return {{"auto", DataFormat::automatic}, {"text", DataFormat::text},
          {"npy", DataFormat::npy},        {"llm.c", DataFormat::llm_c},
          {"uint16", DataFormat::uint16},  {"uint32", DataFormat::uint32},
          {"jsonl", DataFormat::jsonl}};
}

Words<Sharding> words_for(Sharding) {
  return {{"ddp", Sharding::ddp},   {"zero1", Sharding::zero1},    {"zero2", Sharding::zero2},
          {"fsdp", Sharding::fsdp}, {"auto", Sharding::automatic}, {"zero3", Sharding::fsdp},
          {"oss", Sharding::zero1}, {"sdp", Sharding::zero2}};
}

Words<Wire> words_for(Wire) {
  return {{"fp32", Wire::fp32}, {"bf16", Wire::bf16}, {"int8", Wire::int8}};
}

Words<PipelineSchedule> words_for(PipelineSchedule) {
  return {{"gpipe", PipelineSchedule::gpipe},
          {"1f1b", PipelineSchedule::one_f_one_b},
          {"interleaved", PipelineSchedule::interleaved},
          {"zero-bubble", PipelineSchedule::zero_bubble}};
}

Words<DeviceChoice> words_for(DeviceChoice) {
  return {
      {"auto", DeviceChoice::automatic}, {"cpu", DeviceChoice::cpu}, {"cuda", DeviceChoice::cuda}};
}

Words<OptimizerKind> words_for(OptimizerKind) {
  return {
      {"adamw", OptimizerKind::adamw}, {"sgd", OptimizerKind::sgd}, {"muon", OptimizerKind::muon}};
}

Words<Decay> words_for(Decay) {
  return {{"constant", Decay::constant}, {"cosine", Decay::cosine}, {"linear", Decay::linear}};
}

Words<Precision> words_for(Precision) {
  return {{"fp32", Precision::fp32}, {"bf16", Precision::bf16}, {"fp16", Precision::fp16}};
}

std::optional<TimeSpan> parse_time_span(std::string_view text) {
  constexpr std::string_view letters = "dhms";
  constexpr std::array<double, 4> lengths{86400, 3600, 60, 1};
  std::string units;
  std::vector<double> amounts;
  for (const char *next = text.data(), *end = next + text.size(); next != end;) {
    const auto [rest, error] =
        std::from_chars(next, end, amounts.emplace_back(), std::chars_format::fixed);
    if (error != std::errc() || std::signbit(amounts.back())) return std::nullopt;
    units += rest == end ? '$' : *rest;
    next = rest == end ? end : rest + 1;
  }
  if (units == "::$" || units == "-::$") units = letters.substr(letters.size() - units.size());
  double seconds = 0;
  for (std::size_t index = 0, place = 0; index < units.size(); ++index) {
    place = letters.find(units[index], place);
    if (place == letters.npos) return std::nullopt;
    seconds += amounts[index] * lengths[place++];
  }
  return seconds > 0 && seconds < 3660 * lengths[0] ? std::optional(TimeSpan{seconds})
                                                    : std::nullopt;
}

void check_values(const TrainSettings& settings) {
  check_not_empty("--model", settings.model);
  check_paths("--data", settings.data);
  check_paths("--val-data", settings.val_data);
  check_not_empty("--out", settings.out);
  check_not_empty("--prompt", settings.prompt);
  check_count("--steps", settings.steps, 1, max_steps);
  check_count("--seq-len", settings.seq_len, 1, max_batch);
  check_count("--global-batch", settings.global_batch, 1, max_batch);
  check_count("--micro-batch", settings.micro_batch.value_or(1), 1, max_batch);
  check_count("--repeat-every", settings.repeat_every.value_or(0), 0, max_steps);
  if (settings.repeat_every > 0 && !settings.reproducible)
    throw UsageError("--repeat-every needs --reproducible");
  check_count("--shard-group", settings.shard_group.value_or(1), 1, max_ranks_together);
  check_count("--pipeline", settings.pipeline, 1, max_ranks_together);
  check_count("--chunks", settings.chunks.value_or(1), 1, max_chunks);
  check_count("--tensor", settings.tensor, 1, max_ranks_together);
  check_count("--warmup", settings.warmup, 0, max_steps);
  check_count("--eval-every", settings.eval_every.value_or(1), 1, max_steps);
  check_count("--keep", settings.keep, 1, max_steps);
  check_count("--stop-at", settings.stop_at.value_or(1), 1, settings.steps);
  check_count("--generate", settings.generate, 0, max_generated_bytes);
  check_count("--histogram-every", settings.histogram_every.value_or(0), 0, max_steps);
  check_count("--trace-steps", settings.trace_steps, 1, max_steps);
  check_amount("--lr", settings.lr);
  check_amount("--min-lr", settings.min_lr);
  check_amount("--momentum", settings.momentum);
  if (const double peak = settings.peak_tflops.value_or(1); !std::isfinite(peak) || peak <= 0) {
    throw UsageError(fmt::format("--peak-tflops is {}: it must be finite and above 0", peak));
  }
  check_amount("--weight-decay", settings.weight_decay);
  check_amount("--clip", settings.clip);
  check_amount("--temperature", settings.temperature);
  if (settings.optimizer == OptimizerKind::muon) check_fraction("--momentum", settings.momentum);
  check_fraction("--beta1", settings.beta1);
  check_fraction("--beta2", settings.beta2);
  check_fraction("--dropout", settings.dropout.value_or(0));
  if (settings.eval_every && settings.val_data.empty())
    throw UsageError("--eval-every needs --val-data");
  if (!settings.out &&
      (settings.checkpoint_every || settings.resume || settings.stop_at || settings.time_limit)) {
    throw UsageError("--checkpoint-every, --resume, --stop-at and --time-limit need --out");
  }
  if (settings.change_inputs && !settings.resume)
    throw UsageError("--change-inputs needs --resume");
  if (!settings.out && (settings.trace || settings.histogram_every > 0)) {
    throw UsageError("--trace and --histogram-every need --out");
  }
  if (!settings.trace && settings.trace_steps != TrainSettings().trace_steps) {
    throw UsageError("--trace-steps needs --trace");
  }
  if (settings.chunks && settings.schedule != PipelineSchedule::interleaved) {
    throw UsageError("--chunks needs --schedule interleaved");
  }
  if (settings.prompt.size() > max_prompt_bytes) {
    throw UsageError(fmt::format("--prompt is longer than {} bytes", max_prompt_bytes));
  }
}

Json settings_values(const TrainSettings& settings) {
  Json values;
  for_each_named_field(settings, [&](auto name, auto& field) { values[name] = readable(field); });
  return values;
}

std::string settings_json(const TrainSettings& settings) {
  return json_line(settings_values(settings));
}

std::string encode_settings(const TrainSettings& settings) {
  return json_compact(encode(settings));
}

TrainSettings decode_settings(std::string_view argument) {
  constexpr const char* foreign =
      "the rank program takes its settings from `stretto train` of the same version";
  try {
    TrainSettings settings;
    decode(Json::parse(argument), settings);
    // Another version may have settings that this one would ignore.
    if (encode_settings(settings) != argument) throw UsageError(foreign);
    return settings;
  } catch (const Json::exception&) {
    throw UsageError(foreign);
  }
}

}  // namespace stretto::detail::inline apps
