#include "stretto/transports/tcp/handshake.hpp"

#include <fmt/format.h>
#include <sodium.h>

#include "stretto/runtime/wire.hpp"

namespace stretto::detail {
namespace {

constexpr std::uint32_t protocol_version = 1;
constexpr std::size_t handshake_bytes = 256;

using Nonce = std::array<std::uint8_t, 32>;
using Proof = std::array<std::uint8_t, crypto_auth_BYTES>;
static_assert(std::tuple_size_v<Secret> == crypto_auth_KEYBYTES);

struct Challenge {
  std::uint32_t version;
  Nonce nonce;
};

struct Response {
  Rank node;
  Nonce nonce;
  Proof proof;
};

struct Decision {
  bool admitted;
  Proof proof;
};

// The role is signed too, so that neither end's proof can be played back as the other's.
enum class Role : std::uint8_t { caller, hub };

struct Transcript {
  Role signer;
  Challenge challenge;
  Rank node;
  Nonce nonce;
};

Nonce random_bytes() {
  if (sodium_init() < 0) throw Error("libsodium found no source of random numbers");
  Nonce bytes;
  randombytes_buf(bytes.data(), bytes.size());
  return bytes;
}

Proof sign(const Secret& secret, Role signer, const Challenge& challenge,
           const Response& response) {
  const std::string text =
      wire::encode(Transcript{signer, challenge, response.node, response.nonce}).bytes;
  Proof proof;
  crypto_auth(proof.data(), reinterpret_cast<const std::uint8_t*>(text.data()), text.size(),
              secret.data());
  return proof;
}

void verify(const Proof& given, const Proof& expected) {
  if (crypto_verify_32(given.data(), expected.data()) != 0) {
    throw Error("it does not hold this job's secret");
  }
}

template <class T>
Future<T> receive(Connection& connection) {
  co_return wire::decode<T>({.bytes = co_await connection.receive(handshake_bytes)});
}

// Whether the hub, once it has proved itself, gives that place.
Future<bool> ask_for(Connection& connection, Secret secret, Rank node) {
  const Challenge challenge = co_await receive<Challenge>(connection);
  if (challenge.version != protocol_version) {
    throw Error(fmt::format("it speaks version {} of Stretto's protocol, and this program {}",
                            challenge.version, protocol_version));
  }
  Response response{.node = node, .nonce = random_bytes()};
  response.proof = sign(secret, Role::caller, challenge, response);
  connection.send(wire::encode(response).bytes);
  const Decision decision = co_await receive<Decision>(connection);
  verify(decision.proof, sign(secret, Role::hub, challenge, response));
  co_return decision.admitted;
}

}  // namespace

Secret make_secret() { return random_bytes(); }

Secret derive_secret(std::string_view text) {
  Secret secret;
  static_assert(std::tuple_size_v<Secret> == crypto_hash_sha256_BYTES);
  crypto_hash_sha256(secret.data(), reinterpret_cast<const std::uint8_t*>(text.data()),
                     text.size());
  return secret;
}

Future<> admit(Connection& connection, Secret secret, std::function<bool(Rank)> claim) {
  const Challenge challenge{protocol_version, random_bytes()};
  connection.send(wire::encode(challenge).bytes);
  const Response response = co_await receive<Response>(connection);
  verify(response.proof, sign(secret, Role::caller, challenge, response));
  const Decision decision{claim(response.node), sign(secret, Role::hub, challenge, response)};
  connection.send(wire::encode(decision).bytes);
  if (!decision.admitted) throw Error("its place is taken");
}

Future<> introduce(Connection& connection, Secret secret, Rank node) {
  const bool admitted = co_await ask_for(connection, secret, node);
  if (!admitted) throw Error("this place in the job has been taken already");
}

Future<> recognize(Connection& connection, Secret secret) {
  constexpr Rank nobody = -1;
  co_await ask_for(connection, secret, nobody);
}

}  // namespace stretto::detail
