// For a result that each run writes anew.
#pragma once

#include <filesystem>
#include <string_view>

namespace stretto::detail {

/// The file has either its old bytes or all the new. It makes the folders above it, and follows a
/// link. Throws a UsageError, also if what has that name is no regular file.
void replace_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace stretto::detail
