// One rank's actors. It is the supervisor at the top: the first failure that reaches it ends every
// actor and every wait, with that cause. Any thread may call it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "stretto/runtime/actor.hpp"

namespace stretto {

class System;

namespace detail::inline runtime {

class Registry;
class Transport;

/// Equal on every rank.
struct SystemOptions {
  /// A mailbox takes messages from a rank while it holds less than this from that rank.
  std::size_t mailbox_bytes = std::size_t{16} << 20;
  /// How long a message waits for room.
  Duration send_timeout = std::chrono::minutes(10);
};

/// Is asked before an actor of that name handles a message, which waits for the answer. An error
/// is thrown in place of the handler's work.
using Interceptor = std::function<Future<>(const std::string& actor)>;

/// What Stretto's own code does to a System.
struct SystemAccess {
  static std::shared_ptr<Port> spawn(System& system, const std::string& name, ActorInstance actor);
  static std::shared_ptr<Port> port(const System& system, const Address& address);
  /// Call it before the loop runs.
  static void intercept(System& system, Interceptor interceptor);
};

/// Stops every actor as System::stop does, the newest first, then sends what is still queued. Fails
/// if that takes longer than `timeout`, or if messages wait for an actor that was never spawned.
Future<> shut_down(System& system, Duration timeout);

}  // namespace detail::inline runtime

class System {
 public:
  /// Users get theirs from World::actors(). Build and destroy it on the loop's thread, or while the
  /// loop does not run. Without a transport it reaches only its own rank.
  System(detail::Loop& loop, detail::Transport* transport, Rank rank, int size,
         detail::SystemOptions options = {});
  ~System();
  System(const System&) = delete;
  System& operator=(const System&) = delete;

  Rank rank() const;

  /// Builds an `A` from the arguments, and starts it under a name that is unique on this rank.
  template <class A, class... Args>
  ActorRef<A> spawn(const std::string& name, Args&&... arguments) {
    return ActorRef<A>(start_actor(name, detail::instance<A>(std::forward<Args>(arguments)...)));
  }

  /// The actor need not exist yet: messages wait for it.
  template <class A>
  ActorRef<A> find(Rank rank, const std::string& name) const {
    return ActorRef<A>(port({rank, name}));
  }

  /// Stops an actor of this rank once it has handled the messages sent before this call.
  Future<> stop(const std::string& name);

  /// Ends everything as an actor's failure would. Only the first cause counts.
  void fail(std::exception_ptr cause);
  /// Settles when the system has ended: with the first cause, if it failed.
  Future<> ended() const;

 private:
  friend struct detail::SystemAccess;
  friend Future<> detail::shut_down(System& system, Duration timeout);
  std::shared_ptr<detail::Port> start_actor(const std::string& name,
                                            detail::ActorInstance instance);
  std::shared_ptr<detail::Port> port(const Address& address) const;

  std::unique_ptr<detail::Registry> registry_;
};

}  // namespace stretto
