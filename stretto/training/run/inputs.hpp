// The model and the data of a run, opened and checked against each other without LibTorch. The
// command does so before it starts or writes anything, and each rank again for its own use.
#pragma once

#include <cstdint>
#include <optional>

#include "stretto/training/data/samples.hpp"
#include "stretto/training/models/source.hpp"
#include "stretto/training/run/layouts.hpp"
#include "stretto/training/run/settings.hpp"

namespace stretto::detail {

struct RunInputs {
  ModelSource model;
  Samples training;
  std::optional<Samples> validation;
};

/// Reads headers only. Throws a UsageError.
RunInputs open_inputs(const TrainSettings& settings);

/// Makes every check that needs no rank, writing nothing, and returns the settings with absolute
/// paths. What is odd about the data goes to standard error. Throws a UsageError.
TrainSettings checked(TrainSettings settings, int ranks);

RunLayout layout_of(const TrainSettings& settings, int ranks);

}  // namespace stretto::detail
