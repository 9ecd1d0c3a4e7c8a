// What a user may have meant by a flag, a key or a command that does not exist.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace CLI {
class App;
}

namespace stretto::detail::inline apps {

/// "did you mean NAME?" with the nearest of `names`, or `otherwise` if none is near. If `names` are
/// those of a command that launches, a flag of torchrun's gets advice on what to use instead.
std::string suggestion(std::string_view typed, const std::vector<std::string>& names,
                       std::string_view otherwise);

/// Throws the UsageError for an argument that `command` has no place for.
[[noreturn]] void refuse_argument(const CLI::App& command, const std::string& argument);

}  // namespace stretto::detail::inline apps
