// The members of one host call, as its algorithm sees them: numbered from 0, with transfers that
// are told apart by a step's number. An algorithm's order of summation follows from the call alone.
#pragma once

#include <cstdint>
#include <vector>

#include "stretto/transports/collectives/backend.hpp"
#include "stretto/transports/host/kernels.hpp"

namespace stretto::detail::inline transports {

/// The most that one step sends, copies or combines, which bounds how long it holds the loop.
constexpr std::size_t chunk_bytes = std::size_t{512} << 10;

/// What a rank's host calls share.
struct HostResources {
  CollectivesParts parts;
  std::uint64_t sent_bytes = 0;
  std::vector<Buffer> spare_chunks;
};

/// One chunk of memory, on loan. Asking never waits, so no lane can starve another.
class ScratchChunk {
 public:
  explicit ScratchChunk(HostResources& resources);
  ~ScratchChunk();
  ScratchChunk(const ScratchChunk&) = delete;
  ScratchChunk& operator=(const ScratchChunk&) = delete;

  Buffer first(std::size_t bytes) const { return chunk_.slice(0, bytes); }

 private:
  HostResources& resources_;
  Buffer chunk_;
};

struct Team {
  Team(HostResources& resources, const Call& call);

  /// Members are counted modulo `size`.
  Future<> send(std::size_t to, std::uint64_t step, const Buffer& buffer) const;
  Future<> receive(std::size_t from, std::uint64_t step, const Buffer& buffer) const;
  /// Lets the loop's other work run.
  Future<> yield() const;

  HostResources& resources;
  const Call& call;
  std::size_t size;
  std::size_t self;
  Kernel combine;
};

/// Copies the bytes, unless both buffers are the same memory.
void copy(const Buffer& from, const Buffer& to);

// For large calls: chunks flow round the ring of members, and each link carries the least it can.
// Four chunks are in flight at once, so a call needs at most 4 MiB of scratch memory.
Future<> ring_all_gather(const Team& team);
Future<> ring_reduce_scatter(const Team& team);
Future<> ring_all_reduce(const Team& team);
Future<> ring_broadcast(const Team& team);
Future<> ring_reduce(const Team& team);

// For calls of at most one chunk: a logarithmic number of steps. A tree crosses between hosts more
// often if a host's ranks are not a power of two. Both trees and rings cross once for each rank if
// ranks are dealt to the hosts in turn.
Future<> tree_all_gather(const Team& team);
Future<> tree_reduce_scatter(const Team& team);
/// With no bytes, it is a barrier.
Future<> tree_all_reduce(const Team& team);
Future<> tree_broadcast(const Team& team);
Future<> tree_reduce(const Team& team);

}  // namespace stretto::detail::inline transports
