#include "stretto/transports/secret.hpp"

#include <memory>

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline transports {
namespace {

using X25519Key = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;

X25519Key key_from(const Secret& bytes, decltype(&EVP_PKEY_new_raw_public_key) make) {
  X25519Key key(make(EVP_PKEY_X25519, nullptr, bytes.data(), bytes.size()), &EVP_PKEY_free);
  check_openssl(key != nullptr, "make a key");
  return key;
}

}  // namespace

Secret make_secret() {
  start_openssl();
  Secret secret;
  check_openssl(RAND_bytes(secret.data(), std::tuple_size_v<Secret>) == 1, "draw random numbers");
  return secret;
}

Secret derive_secret(std::string_view text) { return derive_secret(Secret{}, text); }

Secret derive_secret(const Secret& secret, std::string_view purpose) {
  start_openssl();
  Secret derived;
  check_openssl(HMAC(EVP_sha256(), secret.data(), std::tuple_size_v<Secret>,
                     reinterpret_cast<const std::uint8_t*>(purpose.data()), purpose.size(),
                     derived.data(), nullptr) != nullptr,
                "derive a key");
  return derived;
}

KeyAgreement::KeyAgreement() {
  const X25519Key own = key_from(private_key_, &EVP_PKEY_new_raw_private_key);
  std::size_t bytes = public_key_.size();
  check_openssl(EVP_PKEY_get_raw_public_key(own.get(), public_key_.data(), &bytes) == 1,
                "make a public key");
}

Secret KeyAgreement::shared_with(const PublicKey& other) const {
  const X25519Key own = key_from(private_key_, &EVP_PKEY_new_raw_private_key);
  const X25519Key peer = key_from(other, &EVP_PKEY_new_raw_public_key);
  const std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)> context(
      EVP_PKEY_CTX_new(own.get(), nullptr), &EVP_PKEY_CTX_free);
  Secret shared;
  std::size_t bytes = shared.size();
  check_openssl(context && EVP_PKEY_derive_init(context.get()) == 1 &&
                    EVP_PKEY_derive_set_peer(context.get(), peer.get()) == 1 &&
                    EVP_PKEY_derive(context.get(), shared.data(), &bytes) == 1,
                "agree on a key");
  return shared;
}

// OpenSSL's own handler at exit would free what a rank's threads still use.
void start_openssl() {
  check_openssl(OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1, "start");
}

void check_openssl(bool is_done, std::string_view action) {
  if (is_done) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  throw Error(fmt::format("OpenSSL could not {}: {}", action, reason ? reason : "no reason given"));
}

}  // namespace stretto::detail::inline transports
