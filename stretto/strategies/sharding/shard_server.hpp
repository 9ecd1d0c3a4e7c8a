// Lets one rank read whole tensors with no call from its peers, whose loops serve their pieces
// while their programs compute, wait at a barrier, or have ended.
//
// A read has one right answer. Every change to a piece begins with a call that needs all ranks, and
// a read ends before its rank makes another call. So no peer is ahead of the reader. A peer that is
// behind holds its reply until it has finished as many changes as the reader has.
#pragma once

#include <cstdint>
#include <optional>

#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

class ShardServer {
 public:
  /// Names the pieces of one tensor, alike on every rank.
  using Key = std::uint64_t;

  ShardServer(const EngineContext& context, const std::string& name);
  /// The pieces stay until every rank of the shard group has come here.
  ~ShardServer();
  ShardServer(const ShardServer&) = delete;
  ShardServer& operator=(const ShardServer&) = delete;

  void publish(Key key, const at::Tensor& piece) const;
  /// This rank reads it no more, or without a key, any. The pieces are freed once every rank has
  /// said so.
  void retire(std::optional<Key> key) const;
  void end_change();
  /// The ranks' pieces, end to end, on the device of `own`. They have `counts` elements.
  at::Tensor fetch(Key key, const at::Tensor& own, at::IntArrayRef counts) const;

 private:
  class ServingActor;

  const EngineContext& context_;
  const std::string name_;
  ActorRef<ServingActor> actor_;
  std::uint64_t changes_ = 0;
};

}  // namespace stretto::detail::inline strategies
