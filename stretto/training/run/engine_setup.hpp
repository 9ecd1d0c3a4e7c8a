// A run's settings as the library takes them.
#pragma once

#include "stretto/training/checkpoints/checkpointer.hpp"
#include "stretto/training/run/layouts.hpp"
#include "stretto/training/run/settings.hpp"

namespace stretto::detail {

Optimizer optimizer_for(const TrainSettings& settings);
EngineOptions options_for(const TrainSettings& settings, const RunLayout& layout);
CheckpointOptions checkpoint_options_for(const TrainSettings& settings,
                                         std::function<void(const CheckpointEvent&)> report);

}  // namespace stretto::detail
