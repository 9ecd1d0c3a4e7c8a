#include "stretto/transports/tcp/tls.hpp"

#include <algorithm>

#include <fmt/ranges.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline transports {
namespace {

constexpr std::size_t record_bytes = SSL3_RT_MAX_PLAIN_LENGTH;

// The name that a key has on the wire.
std::string identity_of(const Secret& secret) {
  return fmt::format("stretto-{:02x}", fmt::join(derive_secret(secret, "TLS identity"), ""));
}

SSL_CTX* make_context() {
  start_openssl();
  SSL_CTX* context = SSL_CTX_new(TLS_method());
  check_openssl(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
                    SSL_CTX_set_num_tickets(context, 0) == 1,
                "set up TLS 1.3");
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  return context;
}

}  // namespace

struct TlsSession::State {
  static State& of(const SSL* ssl) { return *static_cast<State*>(SSL_get_app_data(ssl)); }

  static unsigned offer_key(SSL* ssl, const char* /*hint*/, char* identity, unsigned identity_room,
                            unsigned char* key, unsigned key_room) {
    const std::string& own = of(ssl).identities.front();
    if (own.size() >= identity_room) return 0;
    identity[own.copy(identity, own.size())] = '\0';
    return find_key(ssl, identity, key, key_room);
  }

  static unsigned find_key(SSL* ssl, const char* identity, unsigned char* key, unsigned key_room) {
    State& self = of(ssl);
    const auto found = std::ranges::find(self.identities, std::string_view(identity));
    if (found == self.identities.end() || key_room < sizeof(Secret)) return 0;
    self.chosen = found - self.identities.begin();
    std::ranges::copy(self.secrets[self.chosen], key);
    return sizeof(Secret);
  }

  // It clears OpenSSL's error queue, which the thread's other users of OpenSSL would otherwise
  // find.
  bool needs_input(int result) const {
    const bool needs = SSL_get_error(ssl.get(), result) == SSL_ERROR_WANT_READ;
    ERR_clear_error();
    return needs;
  }

  std::vector<Secret> secrets;
  std::vector<std::string> identities;
  std::size_t chosen = 0;
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl{nullptr, &SSL_free};
  std::string output;
};

TlsSession::TlsSession(Side side, std::vector<Secret> secrets) : state_(std::make_unique<State>()) {
  static SSL_CTX* const context = make_context();
  for (const Secret& secret : secrets) state_->identities.push_back(identity_of(secret));
  state_->secrets = std::move(secrets);
  state_->ssl.reset(SSL_new(context));
  SSL* ssl = state_->ssl.get();
  check_openssl(ssl != nullptr, "start a session");
  SSL_set_bio(ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  check_openssl(SSL_get_rbio(ssl) != nullptr && SSL_get_wbio(ssl) != nullptr, "start a session");
  SSL_set_app_data(ssl, state_.get());
  if (side == Side::server) {
    SSL_set_psk_server_callback(ssl, &State::find_key);
    SSL_set_accept_state(ssl);
  } else {
    SSL_set_psk_client_callback(ssl, &State::offer_key);
    // No authority is trusted, so a server that shows a certificate instead of the key fails.
    SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(ssl);
  }
}

TlsSession::~TlsSession() = default;

std::optional<std::size_t> TlsSession::shake_hands() {
  SSL* ssl = state_->ssl.get();
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl);
  // OpenSSL counts a session under a pre-shared key as reused.
  if (result == 1 && SSL_session_reused(ssl) == 1) return state_->chosen;
  if (state_->needs_input(result)) return std::nullopt;
  throw Error("it does not hold this job's secret");
}

// It encrypts one record at a time, since OpenSSL's buffer never shrinks.
void TlsSession::write(std::string_view plaintext) {
  for (std::size_t written = 0; !plaintext.empty(); plaintext.remove_prefix(written)) {
    check_openssl(SSL_write_ex(state_->ssl.get(), plaintext.data(),
                               std::min(plaintext.size(), record_bytes), &written) == 1,
                  "encrypt a message");
    state_->output = take_output();
  }
}

std::size_t TlsSession::read(std::span<char> plaintext) {
  std::size_t got = 0;
  ERR_clear_error();
  const int result = SSL_read_ex(state_->ssl.get(), plaintext.data(), plaintext.size(), &got);
  if (result == 1) return got;
  if (state_->needs_input(result)) return 0;
  throw Error("a message was altered on the way");
}

void TlsSession::feed(std::string_view ciphertext) {
  std::size_t taken = 0;
  BIO_write_ex(SSL_get_rbio(state_->ssl.get()), ciphertext.data(), ciphertext.size(), &taken);
  check_openssl(taken == ciphertext.size(), "take a message");
}

std::string TlsSession::take_output() {
  BIO* buffer = SSL_get_wbio(state_->ssl.get());
  char* data = nullptr;
  if (const long bytes = BIO_get_mem_data(buffer, &data); bytes > 0) {
    state_->output.append(data, bytes);
    BIO_reset(buffer);
  }
  return std::exchange(state_->output, {});
}

}  // namespace stretto::detail::inline transports
