// The way to reach an actor, on this rank or another. Any thread may use one, and each thread's
// messages to an actor arrive in the order sent.
#pragma once

#include <memory>
#include <string>

#include "stretto/runtime/envelope.hpp"

namespace stretto {

struct Address {
  Rank rank = 0;
  std::string name;

  auto operator<=>(const Address&) const = default;
};

/// The messages that an actor takes. A message is a plain struct. One that names a `Reply` type is
/// a request. One with `static constexpr bool local_only = true` may hold anything, and cannot
/// leave its rank. One with `static constexpr const char* method = "add"` is what Python's actors
/// know as `add`, with its fields as the arguments.
template <class... Ms>
struct Messages {
  using Accepts = Messages;
};

namespace detail::inline runtime {

template <class M, class... Ms>
constexpr bool is_listed(Messages<Ms...> /*list*/) {
  return (std::is_same_v<M, Ms> || ...);
}

template <class A, class M>
concept Takes = is_listed<M>(typename A::Accepts{});

template <class A, class... Ms>
constexpr bool takes_all(Messages<Ms...> /*list*/) {
  return (Takes<A, Ms> && ...);
}

/// What an ActorRef sends through. Outbox implements it.
class Port {
 public:
  virtual ~Port() = default;
  virtual const Address& address() const = 0;
  virtual bool is_remote() const = 0;
  virtual Future<> send(Envelope envelope) = 0;
};

}  // namespace detail::inline runtime

/// `A` is the actor's class, or just the `Messages<...>` that the holder may send it.
template <class A>
class ActorRef {
 public:
  ActorRef() = default;
  explicit ActorRef(std::shared_ptr<detail::Port> port) : port_(std::move(port)) {}

  /// From that of any actor which takes all of A's messages.
  template <class Other>
    requires(detail::takes_all<Other>(typename A::Accepts{}))
  ActorRef(const ActorRef<Other>& other) : port_(other.port_) {}

  explicit operator bool() const { return port_ != nullptr; }
  const Address& address() const { return port().address(); }

  /// If the mailbox is full, a thread blocks until there is room. An actor does not: it gets no
  /// further message until this one has gone, and a coroutine that sends in a loop awaits the
  /// result. Either wait ends in a TimeoutError.
  template <class M>
    requires detail::Takes<A, M>
  Future<> send(M message) const {
    return port().send(detail::make_envelope(std::move(message), port().is_remote()));
  }

  /// The future fails if the actor refuses, fails or stops, or after `timeout`.
  template <detail::Request M>
    requires detail::Takes<A, M>
  Future<typename M::Reply> request(M message, Duration timeout) const {
    detail::Envelope envelope = detail::make_envelope(std::move(message), port().is_remote());
    envelope.timeout = timeout;
    const Future<detail::Payload> reply = envelope.reply.emplace().future();
    port().send(std::move(envelope));
    return reply.then(&detail::unpack_reply<M>);
  }

 private:
  template <class Other>
  friend class ActorRef;

  detail::Port& port() const {
    if (!port_) throw UsageError("this ActorRef is empty: get one from spawn() or find()");
    return *port_;
  }

  std::shared_ptr<detail::Port> port_;
};

}  // namespace stretto
