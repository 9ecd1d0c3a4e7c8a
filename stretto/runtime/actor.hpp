// An actor is a class with one `handle` per message type. All its code runs on its rank's loop
// thread, so its state needs no lock, and it must never block.
//
//   struct Add { int amount; using Reply = int; };
//
//   class Counter : public stretto::Actor {
//    public:
//     using Accepts = stretto::Messages<Add>;
//     int handle(Add add) { return total_ += add.amount; }
//    private:
//     int total_ = 0;
//   };
//
// A handler may be a coroutine that returns Future<Reply>. Handlers start in order of arrival; the
// next starts when the last has returned or first awaits.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "stretto/runtime/actor_ref.hpp"
#include "stretto/runtime/scope.hpp"

namespace stretto {

class Actor;

/// An exception that ended an actor. It keeps naming that actor as it passes up the supervisors.
struct Failure {
  Address actor;
  std::exception_ptr cause;
};

namespace detail::inline runtime {

class ActorCell;

struct Handler {
  /// As the type of an actor's last handler, it takes what the others do not.
  static constexpr std::uint64_t any_type = 0;

  std::uint64_t type;
  /// Runs the actor's handler and answers the envelope. The future settles when both are done.
  Future<> (*call)(Actor& actor, Envelope& envelope, bool remote);
};

template <class A, class M>
Future<> call_handler(Actor& actor, Envelope& envelope, bool remote) {
  if (envelope.fault) std::rethrow_exception(envelope.fault);
  auto handle = [&] { return static_cast<A&>(actor).handle(unpack_message<M>(envelope.payload)); };
  using Result = Yield<decltype(handle)>;
  if constexpr (Request<M>) {
    static_assert(std::is_same_v<Result, typename M::Reply>, "a handler returns its Reply");
    Promise<Result> result;
    result.fulfil_with(handle);
    return result.future().then([reply = envelope.reply, remote]<class... R>(R... value) {
      if (reply) reply->fulfil({pack_reply<M>(std::move(value), remote)...});
    });
  } else if constexpr (std::is_void_v<decltype(handle())>) {
    handle();
    return {};
  } else {
    return handle();
  }
}

struct ActorInstance {
  std::unique_ptr<Actor> actor;
  std::span<const Handler> handlers;
};

template <class A, class... Ms>
std::span<const Handler> handlers_of(Messages<Ms...> /*list*/) {
  static const std::array<Handler, sizeof...(Ms)> handlers{
      Handler{type_id<Ms>(), &call_handler<A, Ms>}...};
  return handlers;
}

/// A rank owns its actors. So a handle that would keep the rank alive, as a World does, reaches an
/// actor as one that does not. That is kept for as long as the actor, which may refer to it.
struct ActorArguments {
  template <class T>
  T&& pass(T&& argument) {
    using Plain = std::remove_cvref_t<T>;
    if constexpr (requires {
                    { unowned(argument) } -> std::same_as<Plain>;
                  }) {
      const auto handle = std::make_shared<Plain>(unowned(argument));
      kept.push_back(handle);
      return static_cast<T&&>(*handle);
    } else {
      return std::forward<T>(argument);
    }
  }
  void hand_to(Actor& actor);

  std::vector<std::shared_ptr<void>> kept;
};

template <class A, class... Args>
ActorInstance instance(Args&&... arguments) {
  ActorArguments passed;
  auto actor = std::make_unique<A>(passed.pass(std::forward<Args>(arguments))...);
  passed.hand_to(*actor);
  return {std::move(actor), handlers_of<A>(typename A::Accepts{})};
}

}  // namespace detail::inline runtime

/// The protected members work from on_start() on, not in the constructor.
class Actor {
 public:
  using Accepts = Messages<>;

  Actor() = default;
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  virtual ~Actor() = default;

 protected:
  virtual void on_start() {}
  /// The last call of an orderly stop, after the children's. A failure skips it.
  virtual Future<> on_stop() { return {}; }
  /// A child has failed and is gone; its name is free to spawn again. Return true if that is dealt
  /// with. Otherwise this actor fails too, and at the top the whole rank does.
  virtual bool on_failure(const Failure& /*failure*/) { return false; }
  /// Comes after the last message from that rank, and before the first from a process that takes
  /// its place.
  virtual void on_peer_lost(Rank /*peer*/, const std::string& /*reason*/) {}

  const Address& address() const;
  /// The rank that sent the message being handled. Read it before the handler first awaits.
  Rank sender() const;
  TimePoint now() const;

  /// Starts a child that this actor supervises, and that stops when this one does.
  template <class A, class... Args>
  ActorRef<A> spawn(const std::string& name, Args&&... arguments) {
    return ActorRef<A>(start_actor(name, detail::instance<A>(std::forward<Args>(arguments)...)));
  }

  template <class A>
  ActorRef<A> find(Rank rank, const std::string& name) const {
    return ActorRef<A>(port({rank, name}));
  }

  /// Calls `work` once, unless the timer is dropped first.
  Timer after(Duration delay, std::function<void()> work);
  Future<> sleep(Duration delay) { return scope().sleep(delay); }

  /// Lets a coroutine run in the background. If it throws, this actor fails.
  void supervise(const Future<>& task);

  /// Runs long work on another thread. `work` must own what it uses: it may outlive the actor.
  template <class F>
  Future<std::invoke_result_t<F&>> offload(F work) {
    Promise<std::invoke_result_t<F&>> promise;
    scope().loop().offload(
        [promise, work = std::move(work)]() mutable { promise.fulfil_with(work); });
    return promise.future();
  }

  /// Stops this actor once the messages now in its mailbox have been handled.
  void stop();

 private:
  friend class detail::ActorCell;
  friend struct detail::ActorArguments;

  detail::ActorCell& cell() const;
  detail::Scope& scope() const;
  std::shared_ptr<detail::Port> start_actor(const std::string& name,
                                            detail::ActorInstance instance);
  std::shared_ptr<detail::Port> port(const Address& address) const;

  detail::ActorCell* cell_ = nullptr;
  std::vector<std::shared_ptr<void>> arguments_;
};

inline void detail::ActorArguments::hand_to(Actor& actor) { actor.arguments_ = std::move(kept); }

}  // namespace stretto
