// One rank's part in `stretto eval`. Every rank makes the same calls; rank 0 alone prints.
#pragma once

#include "apps/settings/settings.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto::detail::inline apps {

/// Scores the first `settings.global_batch` samples of `settings.data`, or all if there are fewer.
/// The settings have been through checked().
void evaluate_model(const World& world, TrainSettings settings, bool prints_json);

}  // namespace stretto::detail::inline apps
