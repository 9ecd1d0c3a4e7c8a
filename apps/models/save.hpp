// Writes a trained model as a Hugging Face folder. The folder appears whole or not at all, and no
// rank holds more than one whole parameter meanwhile.
#pragma once

#include <filesystem>

#include "apps/models/source.hpp"
#include "stretto/strategies/engine.hpp"

namespace stretto::detail::inline apps {

/// Every rank calls it, and rank 0 writes. If that fails, all throw a FileError.
void save_model(const World& world, Engine& engine, const ModelSource& source, Precision precision,
                const std::filesystem::path& folder);

}  // namespace stretto::detail::inline apps
