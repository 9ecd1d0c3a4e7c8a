#include "stretto/runtime/actor.hpp"

#include <boost/core/demangle.hpp>
#include <fmt/format.h>

#include "stretto/runtime/mailbox/registry.hpp"
#include "stretto/runtime/support/hash.hpp"

namespace stretto {
namespace detail::inline runtime {

// The mangled name is fixed by the platform's ABI, so GCC and Clang agree on it.
std::uint64_t hash_type(const std::type_info& type) { return hash_bytes(type.name()); }

std::uint64_t hash_method(std::string_view method) {
  return hash_bytes(fmt::format("{}()", method));
}

Envelope envelope_of_call(std::string_view method, Packet call) {
  std::size_t bytes = envelope_bytes + call.bytes.size();
  for (const Buffer& buffer : call.buffers) bytes += buffer.bytes;
  return {.type = hash_method(method), .cost_bytes = bytes, .payload = {.packet = std::move(call)}};
}

void throw_local_only(const std::type_info& type) {
  throw UsageError(fmt::format("{} is local_only, so it cannot go to another rank",
                               boost::core::demangle(type.name())));
}

}  // namespace detail::inline runtime

detail::ActorCell& Actor::cell() const {
  if (!cell_) throw UsageError("an actor has not started yet in its constructor: use on_start()");
  return *cell_;
}

detail::Scope& Actor::scope() const { return *cell().scope(); }

const Address& Actor::address() const { return cell().address(); }

Rank Actor::sender() const { return cell().sender(); }

TimePoint Actor::now() const { return cell().registry().loop().now(); }

std::shared_ptr<detail::Port> Actor::start_actor(const std::string& name,
                                                 detail::ActorInstance instance) {
  detail::Registry& registry = cell().registry();
  registry.reserve(name);
  registry.start(name, std::move(instance), cell_);
  return port({address().rank, name});
}

std::shared_ptr<detail::Port> Actor::port(const Address& address) const {
  return cell().registry().outbox(address);
}

Timer Actor::after(Duration delay, std::function<void()> work) {
  return scope().after(delay, [cell = cell_, work = std::move(work)] { cell->guard(work); });
}

void Actor::supervise(const Future<>& task) { cell().watch(task); }

void Actor::stop() { cell().stop(); }

}  // namespace stretto
