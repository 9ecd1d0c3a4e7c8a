// A host's processes, as its agent sees them. Loop thread only.
#pragma once

#include <string>

#include "stretto/actors/protocol.hpp"

namespace stretto::detail::inline actors {

class Machine {
 public:
  virtual ~Machine() = default;

  virtual HostFacts facts() const = 0;
  /// From now on it holds memory for the snapshots of at least that many ranks. 0 frees it all.
  virtual void keep_snapshots(int ranks) = 0;
  /// Starts a rank that will join the control network as `node`. Throws UsageError if the program
  /// cannot be run.
  virtual Future<Exit> start(Rank rank, Rank node, const Command& command) = 0;
  /// The next piece that the rank has written, or nothing at the end. Call it from a coroutine.
  virtual Future<std::string> read(Rank rank, Channel channel) = 0;
  /// Whether a signal has stopped the process of that rank, which has not ended yet.
  virtual bool is_suspended(Rank /*rank*/) const { return false; }
  /// Sends the signal to every rank that is still running, and to its process group.
  virtual void signal(int number) = 0;
  /// Kills that rank's process and its process group. Its channels then end as after sweep().
  virtual void kill(Rank /*rank*/) {}
  /// Kills every process that is left, the ranks' descendants included. Each channel then ends once
  /// its remaining output has been read. A real machine also removes what killed processes leave
  /// behind: OpenMP's files in /dev/shm, and a rank's System V segments.
  virtual void sweep() = 0;
  /// Whether all the processes that sweep() has killed have exited. A GPU's driver can hold one for
  /// long, and with it the memory that the next rank needs.
  virtual bool is_empty() const { return true; }
};

}  // namespace stretto::detail::inline actors
