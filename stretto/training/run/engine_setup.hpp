// A run's settings as the library takes them.
#pragma once

#include "stretto/training/checkpoints/checkpointer.hpp"
#include "stretto/training/run/carried.hpp"
#include "stretto/training/run/inputs.hpp"
#include "stretto/training/run/layouts.hpp"
#include "stretto/training/run/settings.hpp"

namespace stretto::detail {

/// Every rank calls it before it allocates anything, and gets the same. Nothing on CPUs.
std::optional<Gpus> survey_gpus(const World& world);

Optimizer optimizer_for(const TrainSettings& settings);
/// The settings have been through choose_defaults().
EngineOptions options_for(const TrainSettings& settings, const RunLayout& layout);
CheckpointOptions checkpoint_options_for(const TrainSettings& settings,
                                         std::function<void(const CheckpointEvent&)> report);

/// The inputs that the first rank pins, or that `saved` has. Every rank calls it, and all throw a
/// UsageError if they are refused, or some host has others.
RunInputs agree_on_inputs(const World& world, const TrainSettings& settings,
                          const std::optional<SavedRun>& saved);

}  // namespace stretto::detail
