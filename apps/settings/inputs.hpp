// The model and the data of a run, opened and checked against each other without LibTorch. The
// command does so before it starts or writes anything, and each rank again for its own use.
#pragma once

#include <cstdint>
#include <optional>

#include "apps/settings/layouts.hpp"
#include "apps/settings/pins.hpp"
#include "stretto/training/data/samples.hpp"

namespace stretto::detail::inline apps {

struct RunInputs {
  Pins pins;
  ModelSource model;
  Samples training;
  std::optional<Samples> validation;
};

// These throw a UsageError.

/// It reads no data.
RunInputs open_inputs(const TrainSettings& settings, Pins pins, ModelSource model);
/// Against the layout, and what else the settings ask of them.
void check_inputs(const TrainSettings& settings, const RunInputs& inputs, int ranks);

/// Makes every check that needs no rank, writing nothing, and returns the settings with absolute
/// paths. What is odd about the data goes to standard error. Only its ranks can check the inputs of
/// a run that has saved, since its checkpoint may be on their hosts.
TrainSettings checked(TrainSettings settings, int ranks);

RunLayout layout_of(const TrainSettings& settings, int ranks);

}  // namespace stretto::detail::inline apps
