// The transport of a job's control messages: TCP in a star. It is separate from the data path, so
// that it still works when that has failed. Node 0 is the hub, and every other node talks to it
// alone. Only a holder of the secret is admitted, each node number only once, and all traffic is in
// TLS.
#pragma once

#include <limits>
#include <memory>
#include <optional>

#include "stretto/runtime/transport.hpp"
#include "stretto/transports/tcp/handshake.hpp"
#include "stretto/transports/tcp/socket.hpp"

namespace stretto::detail::inline transports {

constexpr Rank hub_node = 0;
/// A larger packet closes the connection.
constexpr std::size_t max_frame_bytes = std::size_t{16} << 20;

struct Star {
  Endpoint hub;
  Secret secret{};
  /// The number of nodes, counting the hub.
  int nodes = 1;
  Duration handshake_timeout = std::chrono::seconds(30);
  /// A spoke loses a hub whose host has acknowledged nothing for this long.
  Duration link_timeout = std::chrono::minutes(1);
  /// The most nodes that are alive at once. It may be below `nodes`, since a restarted rank gets a
  /// new number.
  int max_live_nodes = std::numeric_limits<int>::max();
};

/// Lets a node that has found the hub, but cannot learn the secret, say so. It uses this well-known
/// secret, which admits nobody. Unless the node then joins within `grace`, the hub reports it as
/// lost.
struct MissingSecretReport {
  Secret secret{};
  Duration grace{};
  /// Why the node is lost.
  std::string reason;
};

/// Build and destroy both kinds on the loop's thread, or while the loop does not run.
std::unique_ptr<Transport> make_hub(AsioLoop& loop, const Star& star, Descriptor listener,
                                    std::optional<MissingSecretReport> missing_secret_report = {});
/// A spoke that cannot join reports the hub as lost, with the reason. It connects only when it has
/// its first packet to send, so that an actor exists by then to receive that report.
std::unique_ptr<Transport> make_spoke(AsioLoop& loop, const Star& star, Rank node);

}  // namespace stretto::detail::inline transports
