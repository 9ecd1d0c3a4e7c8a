// llm.c's token files: a header of 256 int32, of which the first three are a magic number, a
// version and the count of tokens, and then the tokens.
#pragma once

#include "stretto/training/formats/npy.hpp"

namespace stretto::detail::inline training {

bool is_llm_c(std::string_view file);

/// Throws a UsageError that names `origin`.
IntegerArray parse_llm_c(std::string_view file, const std::filesystem::path& origin);

}  // namespace stretto::detail::inline training
