// Model FLOPs utilisation: the arithmetic that a step needs, as a share of what its ranks could do.
#pragma once

#include <optional>
#include <string_view>

#include "apps/models/outline.hpp"
#include "apps/settings/settings.hpp"
#include "stretto/runtime/device.hpp"

namespace stretto::detail::inline apps {

/// Operations a second on dense matrices, as NVIDIA states them, for a name that the driver gives.
std::optional<double> peak_flops_of(std::string_view gpu, Precision precision, bool tf32 = false);

/// The MFU of a step that took `rank_seconds`, summed over its ranks. Recomputation does not count.
/// Nothing if the device's peak is unknown.
std::optional<double> utilisation(const ModelOutline& model, const TrainSettings& settings,
                                  const Device& device, double rank_seconds);

}  // namespace stretto::detail::inline apps
