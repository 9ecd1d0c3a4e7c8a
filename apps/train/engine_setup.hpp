// A run's settings as the library takes them.
#pragma once

#include "apps/settings/inputs.hpp"
#include "apps/settings/layouts.hpp"
#include "apps/settings/settings.hpp"
#include "apps/train/trainer_state.hpp"
#include "stretto/training/checkpointer.hpp"

namespace stretto::detail::inline apps {

/// What the GPUs of all ranks offer, or nothing on CPUs. Every rank calls it before it allocates
/// anything, and gets the same result.
std::optional<Gpus> gather_gpu_facts(const World& world);

Optimizer optimizer_for(const TrainSettings& settings);
/// The settings have been through choose_defaults().
EngineOptions options_for(const TrainSettings& settings, const RunLayout& layout);
CheckpointOptions checkpoint_options_for(const TrainSettings& settings,
                                         std::function<void(const CheckpointEvent&)> report);

/// The inputs that the first rank pins, or that `saved` has. Every rank calls it, and all throw a
/// UsageError if they are refused, or some host has others.
RunInputs agree_on_inputs(const World& world, const TrainSettings& settings,
                          const std::optional<SavedRun>& saved);

}  // namespace stretto::detail::inline apps
