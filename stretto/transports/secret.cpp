#include "stretto/transports/secret.hpp"

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline transports {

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
