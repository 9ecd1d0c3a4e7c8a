// How each end of a new connection proves that it holds the job's secret, without sending it.
// Each signs a fresh challenge from the other, so a recorded handshake is of no use. What follows
// the handshake is neither signed nor encrypted.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "stretto/runtime/types.hpp"
#include "stretto/transports/tcp/connection.hpp"

namespace stretto::detail {

using Secret = std::array<std::uint8_t, 32>;

Secret make_secret();
/// The same for all who know the text, and so no harder to guess than that.
Secret derive_secret(std::string_view text);

/// The hub's side. Once the caller has proved its number, `claim` takes that place or refuses it.
/// Fails if the caller is not let in.
Future<> admit(Connection& connection, Secret secret, std::function<bool(Rank)> claim);

/// The caller's side. Fails if it is refused, or if the hub does not hold the secret.
Future<> introduce(Connection& connection, Secret secret, Rank node);

/// Fails unless the other end is the hub that holds the secret. It takes no place.
Future<> recognize(Connection& connection, Secret secret);

}  // namespace stretto::detail
