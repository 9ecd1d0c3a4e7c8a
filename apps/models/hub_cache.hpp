// Models that Hugging Face's clients have downloaded. Stretto itself downloads nothing.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace stretto::detail::inline apps {

/// Whether it could name a model on the hub, as "distilbert/distilgpt2" does.
bool is_hub_name(std::string_view text);

/// The snapshot of the main branch, given a model's name or its `models--OWNER--NAME` folder.
std::optional<std::filesystem::path> cached_snapshot(const std::string& name_or_folder);

}  // namespace stretto::detail::inline apps
