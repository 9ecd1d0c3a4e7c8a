// All that a run has taken from outside, as it was at its start. Checkpoints hold it, so neither a
// recovery nor a resume depends on what has become of the model's folder or the data's.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/models/source.hpp"
#include "apps/settings/settings.hpp"
#include "stretto/training/data/pinned_file.hpp"

namespace stretto::detail::inline apps {

struct PinnedModel {
  /// Empty for a preset.
  std::string folder;
  /// The text of config.json.
  std::string config;
  Sidecars sidecars;
  /// A fingerprint, or 0 if it has none.
  std::uint64_t weights = 0;
};

struct PinnedData {
  /// As the flag gave them. None is the built-in text for training, and no data for validation.
  std::vector<std::string> places;
  /// The word for --data-format.
  std::string format;
  std::vector<PinnedFile> files;
};

struct Pins {
  PinnedModel model;
  PinnedData training;
  PinnedData validation;
};

/// What a checkpoint says of its run's inputs.
struct SavedInputs {
  /// Where the checkpoint is older than pins, they have only the model's folder and config.
  Pins pins;
  bool is_pinned = false;
  /// Its settings_json().
  std::string settings;
};

PinnedModel pin_model(const ModelSource& model);

// These throw a UsageError. `remarks` gains what the user may not expect.

Pins pin_inputs(const TrainSettings& settings, const ModelSource& model,
                std::vector<std::string>& remarks);
/// For --resume. They stay as they were, unless --change-inputs asks for those that are named now.
/// Without it, another model or other training data is refused.
Pins pins_for_resume(const TrainSettings& settings, const SavedInputs& saved,
                     std::vector<std::string>& remarks);
/// For a rank to which another launcher has given other paths than to the first.
void relocate(Pins& pins, const TrainSettings& settings);

/// As CBOR. It leaves out the model's folder and config, which have their own places.
std::string format_pins(const Pins& pins);
/// Fills in what format_pins() has. Throws a UsageError that names `origin`.
void parse_pins(std::string_view bytes, const std::string& origin, Pins& pins);

}  // namespace stretto::detail::inline apps
