// What a resumed run does differently from the one that was saved.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stretto::detail::inline apps {

// Both take two JSON objects, and give phrases such as `"seed" from 0 to 9`.

/// Of settings_json(), leaving out those that do not touch the numbers.
std::vector<std::string> changed_settings(std::string_view before, std::string_view now);
/// Of a model's config.json.
std::vector<std::string> changed_config(std::string_view before, std::string_view now);

}  // namespace stretto::detail::inline apps
