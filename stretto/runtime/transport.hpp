// How bytes get from one rank to another. A transport belongs to one loop: call it there, and it
// calls back there, never from inside one of its own methods.
#pragma once

#include <cstdint>
#include <string>

#include "stretto/runtime/future.hpp"
#include "stretto/runtime/types.hpp"
#include "stretto/runtime/wire.hpp"

namespace stretto::detail::inline runtime {

/// Carries packets, in order between each pair of ranks. It queues what it cannot yet send; the
/// mailbox credits above it bound that queue.
class Transport {
 public:
  class Receiver {
   public:
    virtual ~Receiver() = default;
    virtual void receive(Rank from, Packet packet) = 0;
    /// Once for each process, after the last packet from it. A transport may never notice a loss.
    virtual void lose(Rank peer, const std::string& reason) = 0;
    /// As lose(), but what is posted from now on goes to a process that takes its place.
    virtual void replace(Rank peer, const std::string& reason) { lose(peer, reason); }
  };

  virtual ~Transport() = default;

  /// Packets that arrive while there is no receiver are dropped, so attach before the loop runs.
  virtual void attach(Receiver* receiver) = 0;
  /// To another rank. Holds the buffers until they are sent. Dropped if the peer is lost.
  virtual void post(Rank to, Packet packet) = 0;
  /// Ready once all that was posted has left, or cannot.
  virtual Future<> flush() = 0;
};

/// Adds transfers straight into the receiver's own host memory, which collectives are built on.
///
/// A send matches the receive with the same ranks and tag; both name the same number of bytes, and
/// no two transfers in flight between two ranks share a tag. A send may or may not finish before
/// its receive is posted. Both fail with PeerError if the peer is lost, but a receive may
/// still get bytes that had arrived before.
class Fabric : public Transport {
 public:
  using Tag = std::uint64_t;

  virtual Future<> send(Rank to, Tag tag, Buffer buffer) = 0;
  virtual Future<> receive(Rank from, Tag tag, Buffer buffer) = 0;
  /// For a peer that is known to have ended: gives up on all that is under way with it.
  virtual void forget(Rank /*peer*/) {}
};

}  // namespace stretto::detail::inline runtime
