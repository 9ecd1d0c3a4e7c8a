// One end of a TLS 1.3 session, by OpenSSL. There are no certificates: both ends prove a pre-shared
// key, and agree on fresh keys besides, so a secret that leaks later cannot decrypt recorded
// traffic. It does no input or output. Its owner feeds it what arrives, and sends what it puts out.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/transports/secret.hpp"

namespace stretto::detail::inline transports {

class TlsSession {
 public:
  enum class Side { client, server };

  /// A client offers the first of the secrets, and a server accepts any.
  TlsSession(Side side, std::vector<Secret> secrets);
  ~TlsSession();

  /// Which of the secrets both ends hold, or nothing while it needs more input. Throws if they
  /// share none.
  std::optional<std::size_t> shake_hands();
  void write(std::string_view plaintext);
  /// Returns how many bytes it has decrypted, which is 0 if it needs more input. Throws if the
  /// input was altered.
  std::size_t read(std::span<char> plaintext);

  void feed(std::string_view ciphertext);
  std::string take_output();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stretto::detail::inline transports
