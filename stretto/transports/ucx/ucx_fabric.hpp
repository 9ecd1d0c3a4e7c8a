// The Fabric of real ranks: shared memory within a host, and TCP or RDMA between hosts.
// It connects to a peer when first used with it, and sleeps in its loop when nothing moves.
//
// A rank that may have a port takes packets only under its MessageKey. Their bytes are encrypted
// and authenticated. Their buffers, and transfers, go as they are: those are tensors.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "stretto/runtime/loop/asio_loop.hpp"
#include "stretto/runtime/transport.hpp"
#include "stretto/transports/directory.hpp"

namespace stretto::detail::inline transports {

/// UCX_* variables in the environment win over these.
struct UcxOptions {
  Rank rank = 0;
  int size = 1;
  /// Use shared memory alone, and open no port.
  bool single_host = true;
  /// The only network interface that TCP may use. Empty leaves the choice to UCX.
  std::string interface;
  /// The job has ranks that are restarted alone, and whether this is one. Such a rank shares no
  /// queue in memory with another, since a writer that is killed can block a queue for good.
  bool has_independent_ranks = false;
  bool is_independent = false;
};

/// Publishes its address and key at once, so the directory must be private to the job. Build it
/// before the loop runs, and destroy it after the loop has stopped for good; that never waits on a
/// peer.
std::unique_ptr<Fabric> make_ucx_fabric(AsioLoop& loop, Directory& directory,
                                        const UcxOptions& options);

/// UCX's names for what carries data to `peer`, such as "sysv", "cma" or "tcp". `fabric` comes from
/// make_ucx_fabric. Call it on the loop.
Future<std::vector<std::string>> ucx_transports_to(Fabric& fabric, Rank peer);

}  // namespace stretto::detail::inline transports
