// Collectives on host memory, over the Fabric. The call's size and its number of members
// alone pick the algorithm.
#include <algorithm>

#include "stretto/transports/host/team.hpp"

namespace stretto::detail::inline transports {
namespace {

/// Whether fewer steps win over fewer bytes. A ring's steps grow with its members.
bool prefers_tree(const Team& team) {
  constexpr std::size_t bytes_per_member = 2048;
  constexpr std::size_t members_of_a_short_ring = 8;
  const std::size_t bytes = team.call.whole.bytes;
  if (bytes > chunk_bytes) return false;
  if (team.call.operation == Operation::broadcast) return true;
  if (team.call.has_shard() && team.size <= members_of_a_short_ring) return false;
  return bytes <= bytes_per_member * std::max<std::size_t>(team.size, 16);
}

constexpr Duration event_poll_interval = std::chrono::microseconds(100);

class HostBackend final : public Backend {
 public:
  explicit HostBackend(const CollectivesParts& parts) : resources_{parts} {}

  Future<Launch> launch(const Call& call) override {
    // Host memory has an event while a device copies to or from it.
    for (const Buffer* buffer : call.buffers()) {
      while (buffer->ready && !resources_.parts.device.has_happened(buffer->ready)) {
        co_await Scope::current()->sleep(event_poll_interval);
      }
    }
    const Team team(resources_, call);
    co_await run(team);
    co_return Launch{};
  }

  std::uint64_t sent_bytes() const override { return resources_.sent_bytes; }

 private:
  Future<> run(const Team& team) {
    const bool is_small = prefers_tree(team);
    const bool moves_nothing = team.call.whole.bytes == 0 || team.size == 1;
    switch (team.call.operation) {
      case Operation::all_gather:
        return is_small ? tree_all_gather(team) : ring_all_gather(team);
      case Operation::reduce_scatter:
        return is_small ? tree_reduce_scatter(team) : ring_reduce_scatter(team);
      case Operation::all_reduce:
        if (moves_nothing) return {};
        return is_small ? tree_all_reduce(team) : ring_all_reduce(team);
      case Operation::broadcast:
        if (moves_nothing) return {};
        return is_small ? tree_broadcast(team) : ring_broadcast(team);
      case Operation::reduce:
        if (moves_nothing) return {};
        return is_small ? tree_reduce(team) : ring_reduce(team);
      case Operation::barrier:
        return team.size == 1 ? Future<>() : tree_all_reduce(team);
      default:
        return transfer(team.call);
    }
  }

  /// Each buffer goes straight to its peer.
  Future<> transfer(const Call& call) {
    Fabric& fabric = resources_.parts.fabric;
    const Rank rank = resources_.parts.rank;
    std::vector<Future<>> transfers;
    transfers.reserve(call.receives.size() + call.sends.size());
    for (const TaggedTransfer& receive : call.receives) {
      if (receive.peer == rank) continue;
      transfers.push_back(fabric.receive(receive.peer, receive.tag, receive.buffer));
    }
    for (const TaggedTransfer& send : call.sends) {
      if (send.peer == rank) continue;
      resources_.sent_bytes += send.buffer.bytes;
      transfers.push_back(fabric.send(send.peer, send.tag, send.buffer));
    }
    if (const auto own = call.own_transfer(rank)) copy(own->first, own->second);
    return when_all(transfers);
  }

  HostResources resources_;
};

}  // namespace

std::unique_ptr<Backend> make_host_backend(const CollectivesParts& parts) {
  return std::make_unique<HostBackend>(parts);
}

}  // namespace stretto::detail::inline transports
