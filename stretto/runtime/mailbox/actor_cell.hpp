// One name on a rank: its mailbox, and the actor that has the name, if any does. The mailbox exists
// before the actor and outlasts a restart. Every envelope that enters it is finished exactly once,
// which answers a request and returns the sender's credit. Use it on the loop only. It asserts
// that.
#pragma once

#include <deque>
#include <optional>
#include <variant>

#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline runtime {

class Registry;

struct Delivery {
  Envelope envelope;
  Rank from = 0;
  std::function<void()> return_credit;
  /// The interceptor's answer, once it has been asked.
  std::optional<Future<>> verdict;
};

class ActorCell {
 public:
  ActorCell(Registry& registry, Address address);

  const Address& address() const { return address_; }
  Registry& registry() const { return registry_; }
  Rank sender() const { return sender_; }
  /// Null while there is no actor.
  Scope* scope() { return scope_ ? &*scope_ : nullptr; }
  /// An envelope that waits for an actor that has never been spawned, or null.
  const Delivery* unclaimed() const;

  /// `supervisor` is null at the top.
  void start(ActorInstance instance, ActorCell* supervisor);
  void deliver(Delivery&& delivery);
  void report_lost(Rank peer, const std::string& reason);

  /// Holds the mailbox until `wait` is ready.
  void pause(const Future<>& wait);
  /// Fails the actor if `task` does.
  void watch(const Future<>& task);
  /// Calls the actor's own code. If that throws, the actor fails.
  void guard(const std::function<void()>& work);

  /// Ready once the actor has handled what is in its mailbox and is gone.
  Future<> stop();
  /// Ends the actor and its children at once, and refuses their envelopes.
  void kill(const std::exception_ptr& cause);

 private:
  // In `ending` the actor takes no more envelopes, and is about to be destroyed.
  enum class State { unborn, running, ending, gone };
  /// A call of on_start, on_peer_lost or on_stop. It waits in the mailbox like any other message.
  using SystemMessage = std::function<void()>;

  void pump();
  /// True if the delivery has gone back into the mailbox, to wait for the interceptor.
  bool hold_for_verdict(Delivery& delivery);
  void handle(Delivery&& delivery);
  void finish(const Delivery& delivery, const std::exception_ptr& error);
  void refuse(const Delivery& delivery);
  Future<> stop_with_children();
  void fail(const Failure& failure);
  void escalate(const Failure& failure);
  void destroy_actor(const std::exception_ptr& cause);
  void refuse_mailbox();
  /// Runs `work` later, outside the actor's scope, unless this actor has gone by then.
  std::function<void()> while_alive(std::function<void()> work);

  Registry& registry_;
  const Address address_;
  std::deque<std::variant<Delivery, SystemMessage>> mailbox_;
  State state_ = State::unborn;
  int pauses_ = 0;
  bool pumping_ = false;
  bool has_warned_of_drops_ = false;
  Rank sender_ = 0;
  // Counts the actors that have had this name, so that a late callback of an earlier one is
  // ignored.
  std::uint64_t generation_ = 0;
  std::exception_ptr end_cause_;
  Promise<> gone_;

  ActorCell* supervisor_ = nullptr;
  std::vector<ActorCell*> children_;
  ActorInstance instance_;
  std::optional<Scope> scope_;
};

}  // namespace stretto::detail::inline runtime
