#include "apps/settings/pins.hpp"

#include <algorithm>
#include <ranges>

#include <boost/pfr/core_name.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "apps/settings/changes.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/support/hash.hpp"
#include "stretto/training/data/data_files.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;
using Remarks = std::vector<std::string>;

constexpr int pins_version = 1;

// Stored fingerprints depend on all of this function.
std::uint64_t fingerprint_of_weights(const StoredTensors& weights) {
  constexpr std::size_t probed_bytes = 4096;
  std::uint64_t hash = 0;
  for (const auto& [name, tensor] : weights) {
    const std::string_view bytes = tensor.bytes;
    const std::size_t last = bytes.size() - std::min(bytes.size(), probed_bytes);
    for (const std::size_t start : {std::size_t{0}, last / 2, last})
      hash = hash_of(hash, hash_bytes(bytes.substr(start, probed_bytes)));
    tensor.file.release_pages();
  }
  return hash;
}

// Finding the data.

struct NamedFiles {
  std::vector<fs::path> training;
  std::vector<fs::path> validation;
};

NamedFiles find_named(const TrainSettings& settings, const PinnedModel& model, Remarks& remarks) {
  const DataFormat format = settings.data_format;
  FileSearch search{.run_folder = settings.out.value_or(""),
                    .vocabulary = model_of_config(model.config, {}).outline.vocabulary};
  if (format != DataFormat::automatic) {
    const bool is_text = format == DataFormat::text || format == DataFormat::jsonl;
    search.preferred = is_text ? FileKind::text : FileKind::tokens;
  }
  NamedFiles files{.validation = find_files(settings.val_data, search, remarks)};
  files.training = find_files(settings.data, search, remarks, files.validation);
  return files;
}

std::string normal(const std::string& place) {
  return (fs::absolute(place) / "").lexically_normal();
}

bool names_the_same(const PinnedData& pinned, const std::vector<std::string>& places,
                    DataFormat format) {
  return pinned.format == word_for(format) &&
         std::ranges::equal(pinned.places, places, {}, normal, normal);
}

PinnedData pin_data(const std::vector<std::string>& places, const std::vector<fs::path>& files,
                    const TrainSettings& settings, const PinnedModel& model, Remarks& remarks) {
  PinnedData data{places, std::string(word_for(settings.data_format)),
                  pin_files(files, settings.data_format, remarks)};
  if (!files.empty() && data.files.front().are_bytes && has_tokenizer(model.sidecars) &&
      settings.data_format == DataFormat::automatic) {
    refuse(files.front(),
           fmt::format("is text, and {0} has a tokenizer whose tokens are not bytes; make tokens "
                       "with `stretto tokenize --model {0} TEXT... --out tokens.npy`, or pass "
                       "--data-format {1} to use bytes anyway",
                       shown(settings.model), data.files.front().is_jsonl ? "jsonl" : "text"));
  }
  return data;
}

// Comparing with what a run began with.

[[noreturn]] void refuse_resume(std::string_view difference) {
  throw UsageError(fmt::format(
      "{}. To go on with what is named now, pass --change-inputs; to start anew, choose another "
      "--out",
      difference));
}

// Hugging Face's cache keeps "org/name" in a folder "models--org--name".
bool names_folder(const std::string& name, const std::string& folder) {
  const std::string cached = fmt::format(
      "/models--{}/",
      fmt::join(fs::path(name) | std::views::transform([](auto& part) { return part.native(); }),
                "--"));
  return !folder.empty() && (normal(name) == normal(folder) || folder.find(cached) != folder.npos);
}

// Files that have gone from the run's own folder are no change: it has them.
std::vector<std::string> model_changes(const SavedInputs& saved, const PinnedModel& now,
                                       bool is_same_folder) {
  const PinnedModel& before = saved.pins.model;
  std::vector<std::string> changes = changed_config(before.config, now.config);
  if (!saved.is_pinned) return changes;
  if (now.weights != before.weights && (!is_same_folder || now.weights != 0))
    changes.emplace_back("the weights");
  Sidecars both = before.sidecars;
  if (!is_same_folder) both.insert(now.sidecars.begin(), now.sidecars.end());
  for (const auto& [name, bytes] : both) {
    const auto found = now.sidecars.find(name);
    if (found == now.sidecars.end() ? !is_same_folder
                                    : found->second != bytes || !before.sidecars.contains(name))
      changes.push_back(name);
  }
  return changes;
}

PinnedModel model_for_resume(const TrainSettings& settings, const SavedInputs& saved,
                             Remarks& remarks) {
  PinnedModel kept = saved.pins.model;
  const bool is_same_folder = names_folder(settings.model, kept.folder);
  PinnedModel now;
  try {
    now = pin_model(open_model(settings.model, settings.dropout));
  } catch (const UsageError&) {
    if (!is_same_folder) throw;
    remarks.push_back(
        fmt::format("{} cannot be read any more; the run goes on with what it has saved",
                    shown(settings.model)));
    return kept;
  }
  const std::vector<std::string> changes = model_changes(saved, now, is_same_folder);
  if (!changes.empty() && !settings.change_inputs) {
    refuse_resume(fmt::format("{} is not the model that this run began with: it differs in {}",
                              shown(settings.model), fmt::join(changes, ", ")));
  }
  if (!changes.empty() || !saved.is_pinned) return now;
  kept.folder = now.folder;
  return kept;
}

std::optional<std::string> damage_in(const PinnedData& data) try {
  for (const PinnedFile& file : data.files) PinnedReader(file).verify();
  return std::nullopt;
} catch (const UsageError& error) {
  return error.what();
}

bool have_same_bytes(const PinnedData& before, const PinnedData& now) {
  return std::ranges::equal(before.files, now.files, [](PinnedFile one, const PinnedFile& other) {
    one.path = other.path;
    return one == other;
  });
}

bool has_grown(const PinnedData& pinned, const std::vector<fs::path>& files) {
  return files.size() > pinned.files.size() ||
         std::ranges::any_of(pinned.files, [](const PinnedFile& file) {
           std::error_code ignored;
           return fs::file_size(file.path, ignored) > file.offset_bytes + file.bytes;
         });
}

// A checkpoint from before pins has only the number of samples.
void expect_same_count(const PinnedData& now, const std::string& saved_settings) {
  const JsonObject saved = JsonObject::parse(saved_settings, "the run's settings");
  const auto before = saved.integer("data_samples");
  const std::int64_t seq_len = std::max<std::int64_t>(saved.integer("seq_len").value_or(1), 1);
  std::int64_t count = 0;
  for (const PinnedFile& file : now.files)
    count += std::max<std::int64_t>(file.tokens - 1, 0) / seq_len;
  if (!now.files.empty() && before && count != *before)
    refuse_resume(fmt::format("--data has {} samples, and this run had {}", count, *before));
}

// The same number of places, in which each file has its old name or its old position.
std::optional<PinnedData> moved(PinnedData data, const TrainSettings& settings,
                                const std::vector<fs::path>& files) {
  if (data.places.size() != settings.data.size() || data.format != word_for(settings.data_format))
    return std::nullopt;
  data.places = settings.data;
  auto next = files.begin();
  for (PinnedFile& file : data.files) {
    if (files.size() != data.files.size())
      next =
          std::ranges::find(next, files.end(), fs::path(file.path).filename(), &fs::path::filename);
    if (next == files.end()) return std::nullopt;
    file.path = *next++;
  }
  return damage_in(data) ? std::nullopt : std::optional(std::move(data));
}

PinnedData training_for_resume(const TrainSettings& settings, const SavedInputs& saved,
                               const NamedFiles& named, const PinnedModel& model,
                               Remarks& remarks) {
  std::optional<PinnedData> found;
  if (saved.is_pinned && !settings.change_inputs) {
    found = saved.pins.training;
    if (!names_the_same(*found, settings.data, settings.data_format)) {
      found = moved(*found, settings, named.training);
    } else if (const auto damage = damage_in(*found)) {
      refuse_resume(*damage + ". If it has moved, name its new place in --data");
    }
  }
  const PinnedData& kept = found ? *found : saved.pins.training;
  if (found) {
    std::vector<fs::path> paths(kept.files.size());
    std::ranges::transform(kept.files, paths.begin(), &PinnedFile::path);
    if (without_files(paths, named.validation).size() < paths.size())
      refuse_resume("--val-data names files that this run trains on");
    if (has_grown(kept, named.training)) {
      remarks.emplace_back(
          "--data has grown, and the run keeps to what it began with; --change-inputs takes in the "
          "rest");
    }
    return kept;
  }
  PinnedData now = pin_data(settings.data, named.training, settings, model, remarks);
  if (settings.change_inputs) return now;
  if (!saved.is_pinned) {
    expect_same_count(now, saved.settings);
  } else if (!have_same_bytes(kept, now)) {
    refuse_resume(fmt::format("--data is not what this run began with, which was {}",
                              kept.places.empty() ? "the demo's text" : shown(kept.places[0])) +
                  (kept.places.size() > 1 ? " and more" : ""));
  }
  return now;
}

void relocate_data(PinnedData& data, const std::vector<fs::path>& files) {
  if (files.size() != data.files.size()) {
    throw UsageError(fmt::format("the data is in {} files here, and in {} on the first rank",
                                 files.size(), data.files.size()));
  }
  for (std::size_t index = 0; index < files.size(); ++index) data.files[index].path = files[index];
}

// The stored form: a struct is a map by the names of its fields, and all text is bytes.

using Cbor = nlohmann::json;

template <class T>
Cbor stored(const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else if constexpr (std::is_same_v<T, std::string>) {
    return Cbor::binary({value.begin(), value.end()});
  } else if constexpr (std::is_same_v<T, Sidecars>) {
    Cbor map = Cbor::object();
    for (const auto& [name, bytes] : value) map[name] = stored(bytes);
    return map;
  } else if constexpr (std::ranges::range<T>) {
    Cbor list = Cbor::array();
    for (const auto& each : value) list.push_back(stored(each));
    return list;
  } else {
    Cbor map;
    boost::pfr::for_each_field(value, [&](const auto& field, std::size_t index) {
      map[std::string(boost::pfr::names_as_array<T>().at(index))] = stored(field);
    });
    return map;
  }
}

template <class T>
void load_stored(const Cbor& from, T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    value = from.get<T>();
  } else if constexpr (std::is_same_v<T, std::string>) {
    value.assign(from.get_binary().begin(), from.get_binary().end());
  } else if constexpr (std::is_same_v<T, Sidecars>) {
    // The names come from a file, and become those of files.
    for (const auto& item : from.items()) {
      if (is_sidecar(item.key())) load_stored(item.value(), value[item.key()]);
    }
  } else if constexpr (std::ranges::range<T>) {
    for (const Cbor& each : from) load_stored(each, value.emplace_back());
  } else {
    boost::pfr::for_each_field(value, [&](auto& field, std::size_t index) {
      load_stored(from.at(std::string(boost::pfr::names_as_array<T>().at(index))), field);
    });
  }
}

}  // namespace

PinnedModel pin_model(const ModelSource& model) {
  return {model.folder.value_or(""), config_to_save(model).dump(), model.sidecars,
          fingerprint_of_weights(model.weights)};
}

Pins pin_inputs(const TrainSettings& settings, const ModelSource& model, Remarks& remarks) {
  Pins pins{.model = pin_model(model)};
  const NamedFiles named = find_named(settings, pins.model, remarks);
  pins.training = pin_data(settings.data, named.training, settings, pins.model, remarks);
  pins.validation = pin_data(settings.val_data, named.validation, settings, pins.model, remarks);
  return pins;
}

Pins pins_for_resume(const TrainSettings& settings, const SavedInputs& saved, Remarks& remarks) {
  Pins pins{.model = model_for_resume(settings, saved, remarks)};
  const NamedFiles named = find_named(settings, pins.model, remarks);
  pins.training = training_for_resume(settings, saved, named, pins.model, remarks);

  const PinnedData& kept = saved.pins.validation;
  if (saved.is_pinned && !settings.change_inputs &&
      names_the_same(kept, settings.val_data, settings.data_format) && !damage_in(kept)) {
    pins.validation = kept;
    return pins;
  }
  pins.validation = pin_data(settings.val_data, named.validation, settings, pins.model, remarks);
  if (!kept.files.empty() && !have_same_bytes(kept, pins.validation))
    remarks.emplace_back("--val-data has changed, so val_loss will not compare with what it was");
  return pins;
}

void relocate(Pins& pins, const TrainSettings& settings) {
  Remarks ignored;
  const NamedFiles named = find_named(settings, pins.model, ignored);
  relocate_data(pins.training, named.training);
  relocate_data(pins.validation, named.validation);
}

std::string format_pins(const Pins& pins) {
  std::string bytes;
  Cbor::to_cbor({{"version", pins_version},
                 {"weights", pins.model.weights},
                 {"companions", stored(pins.model.sidecars)},
                 {"training", stored(pins.training)},
                 {"validation", stored(pins.validation)}},
                bytes);
  return bytes;
}

void parse_pins(std::string_view bytes, const std::string& origin, Pins& pins) try {
  const Cbor all = Cbor::from_cbor(bytes);
  if (all.at("version") != pins_version)
    refuse(origin, "names its inputs as a newer Stretto does: upgrade to use it");
  load_stored(all.at("weights"), pins.model.weights);
  load_stored(all.at("companions"), pins.model.sidecars);
  load_stored(all.at("training"), pins.training);
  load_stored(all.at("validation"), pins.validation);
} catch (const Cbor::exception& error) {
  refuse(origin, fmt::format("its list of inputs is damaged: {}", error.what()));
}

}  // namespace stretto::detail::inline apps
