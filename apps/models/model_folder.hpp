// Writes weights for others to load, one tensor at a time. What it writes appears whole or not at
// all.
#pragma once

#include <functional>

#include "apps/models/source.hpp"
#include "stretto/strategies/modes.hpp"

namespace stretto::detail::inline apps {

struct WeightSource {
  std::vector<TensorLayout> layouts;
  /// Called once for each, in order.
  std::function<std::string(const TensorLayout&)> read;
  /// What fp32 tensors are rounded to. A value that is too large for it is a FileError.
  Precision precision = Precision::fp32;
};

/// Throws if there is a file of that name.
void write_weights(const std::filesystem::path& file, const WeightSource& weights);

/// Writes a Hugging Face folder. If it exists already, only its weights are overwritten.
void write_model_folder(const std::filesystem::path& folder, const WeightSource& weights,
                        JsonObject config, const Sidecars& sidecars);

}  // namespace stretto::detail::inline apps
