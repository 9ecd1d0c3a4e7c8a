// The transport of a job's control messages: TCP in a star, apart from the data path that may be
// the thing that broke. Node 0 is the hub, and every other node talks to it alone. Only a holder of
// the secret gets in, and each number only once, and all that they say is in TLS.
#pragma once

#include <limits>
#include <memory>
#include <optional>

#include "stretto/runtime/transport.hpp"
#include "stretto/transports/tcp/handshake.hpp"
#include "stretto/transports/tcp/socket.hpp"

namespace stretto::detail::inline transports {

constexpr Rank hub_node = 0;
/// A larger packet loses the connection.
constexpr std::size_t max_frame_bytes = std::size_t{16} << 20;

struct Star {
  Endpoint hub;
  Secret secret{};
  /// The hub included.
  int nodes = 1;
  Duration handshake_timeout = std::chrono::seconds(30);
  /// A spoke loses a hub whose host has acknowledged nothing for this long.
  Duration link_timeout = std::chrono::minutes(1);
  /// The most nodes that there are at any one time, if that is fewer.
  int crowd = std::numeric_limits<int>::max();
};

/// For a node that finds the hub and has no way to learn the secret. It proves one that is no
/// secret, which lets nobody in. Unless the node comes after all, the hub then stops waiting for
/// it.
struct Doorbell {
  Secret secret{};
  Duration grace{};
  /// Why the node is lost.
  std::string reason;
};

/// Build and destroy both kinds on the loop's thread, or while the loop does not run.
std::unique_ptr<Transport> make_hub(AsioLoop& loop, const Star& star, Descriptor listener,
                                    std::optional<Doorbell> doorbell = {});
/// If it cannot get in, it loses the hub, with the reason. It calls only with its first packet, so
/// that an actor is there by then to hear of that.
std::unique_ptr<Transport> make_spoke(AsioLoop& loop, const Star& star, Rank node);

}  // namespace stretto::detail::inline transports
