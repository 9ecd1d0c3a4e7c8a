#include "stretto/transports/tcp/handshake.hpp"

#include <fmt/format.h>

#include "stretto/runtime/wire.hpp"

namespace stretto::detail::inline transports {
namespace {

constexpr std::uint32_t protocol_version = 2;
constexpr std::size_t handshake_bytes = 256;

struct Request {
  std::uint32_t version;
  Rank node;
};

struct Decision {
  std::uint32_t version;
  bool admitted;
};

template <class T>
Future<T> receive(Connection& connection) {
  co_return wire::decode<T>({.bytes = co_await connection.receive(handshake_bytes)});
}

// Authenticates the hub, and returns whether it admits this client as that node.
Future<bool> request_admission(Connection& connection, Secret secret, Rank node) {
  std::vector<Secret> secrets(1, secret);
  co_await connection.secure(TlsSession::Side::client, std::move(secrets));
  connection.send(wire::encode(Request{protocol_version, node}).bytes);
  const Decision decision = co_await receive<Decision>(connection);
  if (decision.version != protocol_version) {
    throw Error(fmt::format("it speaks version {} of Stretto's protocol, and this program {}",
                            decision.version, protocol_version));
  }
  co_return decision.admitted;
}

}  // namespace

Future<> admit(Connection& connection, std::vector<Secret> secrets,
               std::function<bool(std::size_t secret, Rank node)> claim) {
  const std::size_t secret =
      co_await connection.secure(TlsSession::Side::server, std::move(secrets));
  const Request request = co_await receive<Request>(connection);
  const Decision decision{protocol_version,
                          request.version == protocol_version && claim(secret, request.node)};
  connection.send(wire::encode(decision).bytes);
  if (!decision.admitted) throw Error("its place is taken");
}

Future<> join_hub(Connection& connection, Secret secret, Rank node) {
  const bool admitted = co_await request_admission(connection, secret, node);
  if (!admitted) throw Error("this place in the job has been taken already");
}

Future<> probe_hub(Connection& connection, Secret secret, Rank announced_node) {
  co_await request_admission(connection, secret, announced_node);
}

}  // namespace stretto::detail::inline transports
