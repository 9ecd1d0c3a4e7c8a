// Keys, from OpenSSL.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace stretto::detail::inline transports {

using Secret = std::array<std::uint8_t, 32>;

Secret make_secret();
/// Gives the same key to all who know the text, so it is no harder to guess than the text is.
Secret derive_secret(std::string_view text);
/// Derives a different key for each purpose. It reveals nothing of `secret`.
Secret derive_secret(const Secret& secret, std::string_view purpose);

/// Call it before any other use of OpenSSL.
void start_openssl();
/// Throws with OpenSSL's reason unless `is_done`. `action` completes "OpenSSL could not ...".
void check_openssl(bool is_done, std::string_view action);

}  // namespace stretto::detail::inline transports
