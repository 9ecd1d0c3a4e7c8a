// A run's settings as the library takes them.
#pragma once

#include "stretto/training/checkpoints/checkpointer.hpp"
#include "stretto/training/run/defaults.hpp"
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

}  // namespace stretto::detail
