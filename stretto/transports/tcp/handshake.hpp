// How a new connection becomes a node's. TLS comes first, in which each end proves that it holds
// the job's secret; all that follows is encrypted and authenticated. Then the caller asks for its
// place.
#pragma once

#include <functional>
#include <vector>

#include "stretto/runtime/types.hpp"
#include "stretto/transports/secret.hpp"
#include "stretto/transports/tcp/connection.hpp"

namespace stretto::detail::inline transports {

/// The hub's side. Once the caller has proved one of the secrets, `claim` gets the index of that
/// and the caller's number, and takes that place or refuses it. Fails if the caller is not let in.
Future<> admit(Connection& connection, std::vector<Secret> secrets,
               std::function<bool(std::size_t secret, Rank node)> claim);

/// The caller's side. Fails if it is refused, or if the hub does not hold the secret.
Future<> introduce(Connection& connection, Secret secret, Rank node);

/// Fails unless the other end is a hub that holds the secret. It names a node only to ring the
/// hub's Doorbell.
Future<> recognize(Connection& connection, Secret secret, Rank ringing_for = -1);

}  // namespace stretto::detail::inline transports
