// The versions of the libraries that this process loads, which need not be those it was built with.
#pragma once

#include <string>

namespace stretto::detail::inline transports {

/// The version of what is not installed.
constexpr const char* no_version = "none";

std::string ucx_version();
/// It loads the library, but touches no GPU. A copy that LibTorch has loaded is found first.
std::string nccl_version();

}  // namespace stretto::detail::inline transports
