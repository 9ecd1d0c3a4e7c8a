// Models that --model knows by name. Each is a config.json, which is then read as a user's would
// be.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace stretto::detail::inline apps {

/// The names, separated by commas. Each family is listed from its smallest model up.
std::string preset_names();

std::optional<std::string> preset_config(std::string_view name);

}  // namespace stretto::detail::inline apps
