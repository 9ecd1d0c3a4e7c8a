// Lets one rank read whole tensors with no call from its peers, whose loops serve their pieces
// while their programs compute, wait at a barrier, or have ended.
//
// A read has one right answer. Every change to a piece begins with a call that needs all ranks, and
// a read ends before its rank makes another call. So no peer is ahead of the reader. A peer that is
// behind holds its reply until it has finished as many changes as the reader has.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

/// The ranks that make a change.
enum class Reach { job, stage };

class ShardServer {
 public:
  /// Names the pieces of one tensor, alike on every rank.
  using Key = std::uint64_t;
  struct Holding {
    Rank rank = 0;
    Key key = 0;
    std::int64_t count = 0;
  };

  /// Every rank calls it.
  ShardServer(const EngineContext& context, const std::string& name);
  /// The pieces stay until every rank that may read them has come here.
  ~ShardServer();
  ShardServer(const ShardServer&) = delete;
  ShardServer& operator=(const ShardServer&) = delete;

  void publish(Key key, const at::Tensor& piece) const;
  /// This rank reads it no more, or without a key, any. The pieces are freed once every rank has
  /// said so.
  void retire(std::optional<Key> key) const;
  void end_change(Reach reach);
  /// Those pieces, end to end, on the device of `own`, which is this rank's if it is among them.
  at::Tensor fetch(const std::vector<Holding>& holdings, const at::Tensor& own) const;
  /// The same, from the shard group, whose pieces have `counts` elements.
  at::Tensor fetch(Key key, const at::Tensor& own, const DataGroups& groups,
                   at::IntArrayRef counts) const;
  bool has_readers() const { return peers_.size() > 1; }

 private:
  class ServingActor;
  struct Peer {
    Rank rank = 0;
    std::string actor;
    int stage = 0;
  };

  static std::vector<Peer> find_peers(const EngineContext& context, const std::string& name);

  const EngineContext& context_;
  const std::vector<Peer> peers_;
  ActorRef<ServingActor> actor_;
  /// By Reach. A change of the whole job counts in both.
  std::array<std::uint64_t, 2> changes_{};
};

}  // namespace stretto::detail::inline strategies
