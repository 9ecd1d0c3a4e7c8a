// The handshake on a new connection. In TLS, each end proves that it holds the job's secret, and
// all that follows is encrypted and authenticated. Then the client asks to join as a given node.
#pragma once

#include <functional>
#include <vector>

#include "stretto/runtime/types.hpp"
#include "stretto/transports/secret.hpp"
#include "stretto/transports/tcp/connection.hpp"

namespace stretto::detail::inline transports {

/// The hub's side. Once the client has proved one of the secrets, `claim` gets the index of that
/// secret and the client's node number, and returns whether to admit it. Fails if the client is not
/// admitted.
Future<> admit(Connection& connection, std::vector<Secret> secrets,
               std::function<bool(std::size_t secret, Rank node)> claim);

/// The client's side. Fails if it is refused, or if the hub does not hold the secret.
Future<> join_hub(Connection& connection, Secret secret, Rank node);

/// Fails unless the other end is a hub that holds the secret. It does not join. `announced_node`
/// matters only to a hub with a MissingSecretReport.
Future<> probe_hub(Connection& connection, Secret secret, Rank announced_node = -1);

}  // namespace stretto::detail::inline transports
