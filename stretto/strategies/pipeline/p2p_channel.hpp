// The user's thread's side of the stage actor: it turns lists of tensors into messages and back.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "stretto/strategies/blueprint.hpp"
#include "stretto/strategies/pipeline/stage_actor.hpp"
#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

/// Some tensors of a list may be undefined. Those that arrive are leaves, and require a gradient if
/// the sender's did.
class P2pChannel {
 public:
  /// A task's tensors, and the task that takes them.
  using Output = std::optional<std::pair<Task, Tensors>>;

  P2pChannel(const EngineContext& context, const std::string& name);
  ~P2pChannel();
  P2pChannel(const P2pChannel&) = delete;
  P2pChannel& operator=(const P2pChannel&) = delete;

  void begin(std::shared_ptr<const StagePlan> plan, std::int64_t microbatches);
  /// Hands over the last task's output, and waits for the next assignment and its input.
  std::pair<Assignment, Tensors> next(const Output& output);

  /// `peer` is a pipeline rank.
  Future<> send(Rank peer, const std::string& label, const Tensors& tensors);
  Tensors receive(Rank peer, const std::string& label);

 private:
  StageMessage pack(const Tensors& tensors, const std::string& label) const;
  MakeRoom room_maker() const;
  Tensors unpack(const StageMessage& message) const;

  const EngineContext& context_;
  ActorRef<StageActor> actor_;
};

}  // namespace stretto::detail::inline strategies
