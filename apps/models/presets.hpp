// Models that --model knows by name. Each is a config.json, and goes the way of a user's.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace stretto::detail::inline apps {

/// Each family from the smallest up, with commas between.
std::string preset_names();

std::optional<std::string> preset_config(std::string_view name);

}  // namespace stretto::detail::inline apps
