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

/// An X25519 key pair, by which two ranks agree on a secret over a channel that others can read.
class KeyAgreement {
 public:
  using PublicKey = std::array<std::uint8_t, 32>;

  KeyAgreement();

  const PublicKey& public_key() const { return public_key_; }
  /// The holder of that key gets the same from this one's.
  Secret shared_with(const PublicKey& other) const;

 private:
  Secret private_key_ = make_secret();
  PublicKey public_key_{};
};

/// Call it before any other use of OpenSSL.
void start_openssl();
/// Throws with OpenSSL's reason unless `is_done`. `action` completes "OpenSSL could not ...".
void check_openssl(bool is_done, std::string_view action);

}  // namespace stretto::detail::inline transports
