// One rank's part in `stretto train`. Every rank makes the same calls; rank 0 alone prints and
// writes.
#pragma once

#include "apps/settings/settings.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto::detail::inline apps {

/// The settings have been through checked(). `on_terminal` says where the output ends up.
void train(const World& world, const TrainSettings& settings, bool on_terminal);

}  // namespace stretto::detail::inline apps
