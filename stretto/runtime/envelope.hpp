// A message with its type erased, as mailboxes carry it. Nothing here is public.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <typeinfo>

#include "stretto/runtime/future.hpp"
#include "stretto/runtime/portable.hpp"
#include "stretto/runtime/types.hpp"
#include "stretto/runtime/wire.hpp"

namespace stretto::detail::inline runtime {

/// The same in every program built for this platform.
std::uint64_t hash_type(const std::type_info& type);

/// The type of every message that names this method, in either language.
std::uint64_t hash_method(std::string_view method);

template <class M>
concept Named =
    requires { std::string_view(M::method); } && !std::is_member_pointer_v<decltype(&M::method)>;

template <class M>
std::uint64_t type_id() {
  static const std::uint64_t id = [] {
    if constexpr (Named<M>) return hash_method(M::method);
    return hash_type(typeid(M));
  }();
  return id;
}

template <class M>
concept LocalOnly = M::local_only;

template <class M>
concept Request = requires { typename M::Reply; };

/// Within a rank a value moves as it is. Between ranks, or if its message is Named, it is encoded.
struct Payload {
  std::shared_ptr<void> object;
  Packet packet;
};

[[noreturn]] void throw_local_only(const std::type_info& type);

/// `value` is a message of type `M`, or the reply to one.
template <class M, class T>
Payload pack(T value, bool remote) {
  if (!remote) return {.object = std::make_shared<T>(std::move(value))};
  if constexpr (LocalOnly<M>) {
    throw_local_only(typeid(M));
  } else {
    return {.packet = wire::encode(value)};
  }
}

template <class M, class T>
T unpack(const Payload& payload) {
  if (payload.object) return std::move(*static_cast<T*>(payload.object.get()));
  if constexpr (LocalOnly<M>) {
    throw_local_only(typeid(M));
  } else {
    return wire::decode<T>(payload.packet);
  }
}

template <class M>
M unpack_message(const Payload& payload) {
  if constexpr (Named<M>) {
    return read_call<M>(payload.packet);
  } else {
    return unpack<M, M>(payload);
  }
}

template <class M>
Payload pack_reply(typename M::Reply value, bool remote) {
  if constexpr (Named<M>) {
    return {.packet = write_reply(value)};
  } else {
    return pack<M>(std::move(value), remote);
  }
}

template <class M>
M::Reply unpack_reply(const Payload& payload) {
  if constexpr (Named<M>) {
    return read_reply<typename M::Reply>(payload.packet);
  } else if constexpr (!std::is_void_v<typename M::Reply>) {
    return unpack<M, typename M::Reply>(payload);
  }
}

struct Envelope {
  std::uint64_t type = 0;
  /// How much of the mailbox's capacity it uses until it has been handled.
  std::size_t cost_bytes = 0;
  Payload payload;
  /// Set on a request.
  std::optional<Promise<Payload>> reply;
  Duration timeout{};
  /// An injected fault, which the handler throws in place of its work.
  std::exception_ptr fault;
};

constexpr std::size_t envelope_bytes = 128;

/// For a packet that write_call has made.
Envelope envelope_of_call(std::string_view method, Packet call);

template <class M>
Envelope make_envelope(M message, bool remote) {
  if constexpr (Named<M>) {
    return envelope_of_call(M::method, write_call(message));
  } else {
    wire::Writer measure;
    if constexpr (!LocalOnly<M>) measure.write(message);
    return {.type = type_id<M>(),
            .cost_bytes = envelope_bytes + sizeof(M) + measure.size(),
            .payload = pack<M>(std::move(message), remote)};
  }
}

}  // namespace stretto::detail::inline runtime
