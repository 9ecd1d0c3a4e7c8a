// The weights in a Hugging Face folder, matched to a model. Either every parameter is there with
// its shape and nothing else is, or the folder has no weights at all.
#pragma once

#include <filesystem>

#include "apps/models/outline.hpp"
#include "stretto/training/formats/safetensors.hpp"

namespace stretto::detail::inline apps {

/// The weights by the outline's names, or none if the folder has none. Reads model.safetensors, or
/// the files that its index names. Throws a UsageError, also for weights that are there in a form
/// that it cannot read.
StoredTensors find_weights(const std::filesystem::path& folder, const ModelOutline& outline);

}  // namespace stretto::detail::inline apps
