// Sends lists of tensors to other pipeline ranks and receives theirs, from the user's thread. The
// stage actor does the transfers.
#pragma once

#include <deque>
#include <functional>

#include "stretto/strategies/blueprint.hpp"
#include "stretto/strategies/pipeline/stage_actor.hpp"
#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

class P2pChannel {
 public:
  /// Waits for a message. Its tensors are leaves, and require a gradient if the sender's did.
  using Arrival = std::function<Tensors()>;

  P2pChannel(const EngineContext& context, const std::string& name);
  ~P2pChannel();
  P2pChannel(const P2pChannel&) = delete;
  P2pChannel& operator=(const P2pChannel&) = delete;

  /// `peer` is a pipeline rank. Some tensors may be undefined.
  void send(Rank peer, const std::string& label, const Tensors& tensors);
  Arrival receive(Rank peer, const std::string& label);
  /// Waits until at most `left` sends are under way.
  void drain(std::size_t left = 0);

 private:
  const EngineContext& context_;
  const std::vector<Rank>& members_;
  /// NCCL needs one order of launches across all groups, so there each call is waited for until it
  /// is on its stream. On the host, groups never wait for each other.
  const bool waits_;
  ActorRef<StageActor> actor_;
  std::deque<Future<>> sending_;
};

}  // namespace stretto::detail::inline strategies
