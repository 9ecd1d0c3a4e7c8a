#include "stretto/runtime/mailbox/outbox.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "stretto/runtime/mailbox/registry.hpp"

namespace stretto::detail::inline runtime {

Outbox::Outbox(Registry& registry, Address to)
    : registry_(registry), to_(std::move(to)), remote_(to_.rank != registry.rank()) {}

Future<> Outbox::send(Envelope envelope) {
  std::unique_lock lock(mutex_);
  if (closed_) std::rethrow_exception(closed_);
  const bool has_room = parked_.empty() && unhandled_bytes_ < registry_.options().mailbox_bytes;
  if (has_room && !envelope.reply) {
    // On the loop, an envelope for another rank can leave at once, unless an earlier one is still
    // in the loop's queue.
    if (!remote_ || !registry_.loop().is_current() || posted_ > 0) {
      admit(std::move(envelope), {});
      return {};
    }
    unhandled_bytes_ += envelope.cost_bytes;
    lock.unlock();
    registry_.dispatch(*this, std::move(envelope), {});
    return {};
  }
  const Duration timeout = envelope.reply ? envelope.timeout : registry_.options().send_timeout;
  const TimePoint deadline = later(registry_.loop().now(), timeout);
  if (has_room) {
    admit(std::move(envelope), deadline);
    return {};
  }

  const std::uint64_t id = next_id_++;
  parked_.push_back({.id = id, .envelope = std::move(envelope), .deadline = deadline});
  Future<> admitted = parked_.back().admitted.future();
  registry_.scope().post([this, id] { start_expiry(id); });
  const bool on_loop = registry_.loop().is_current();
  lock.unlock();
  on_loop ? registry_.pause_current_actor(admitted) : admitted.get();
  return admitted;
}

// Called with the mutex held, which is what keeps envelopes in order.
void Outbox::admit(Envelope&& envelope, TimePoint deadline) {
  unhandled_bytes_ += envelope.cost_bytes;
  if (remote_) ++posted_;
  // Not through the registry's scope, whose guard would double the cost of a local message.
  registry_.loop().post(
      [self = shared_from_this(), envelope = std::move(envelope), deadline]() mutable {
        if (self->remote_) --self->posted_;
        if (!self->closed_) {
          Registry& registry = self->registry_;
          registry.scope().run([&] { registry.dispatch(*self, std::move(envelope), deadline); });
        } else if (envelope.reply) {
          envelope.reply->fail(self->closed_);
        }
      });
}

ActorCell& Outbox::cell() {
  registry_.loop().assert_on_loop();
  if (!cell_) cell_ = &registry_.cell(to_.name);
  return *cell_;
}

void Outbox::release(std::size_t cost_bytes) {
  registry_.loop().assert_on_loop();
  std::list<Parked> admitted;
  {
    const std::scoped_lock lock(mutex_);
    unhandled_bytes_ -= std::min(cost_bytes, unhandled_bytes_);
    while (!parked_.empty() && unhandled_bytes_ < registry_.options().mailbox_bytes) {
      admit(std::move(parked_.front().envelope), parked_.front().deadline);
      admitted.splice(admitted.end(), parked_, parked_.begin());
    }
  }
  for (const Parked& parked : admitted) parked.admitted.fulfil();
}

void Outbox::start_expiry(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  if (auto found = std::ranges::find(parked_, id, &Parked::id); found != parked_.end()) {
    found->expiry = registry_.loop().call_at(found->deadline, [this, id] { expire(id); });
  }
}

void Outbox::expire(std::uint64_t id) {
  std::list<Parked> expired;
  {
    const std::scoped_lock lock(mutex_);
    expired.splice(expired.end(), parked_, std::ranges::find(parked_, id, &Parked::id));
  }
  const Parked& parked = expired.front();
  const auto error = std::make_exception_ptr(
      TimeoutError(fmt::format("rank {} gave up waiting for room in the mailbox of {:?} on rank {}",
                               registry_.rank(), to_.name, to_.rank)));
  // A request reports through its reply, so its sender carries on.
  if (parked.envelope.reply) {
    parked.envelope.reply->fail(error);
    parked.admitted.fulfil();
  } else {
    parked.admitted.fail(error);
  }
}

Future<> Outbox::drained() {
  registry_.loop().assert_on_loop();
  const std::scoped_lock lock(mutex_);
  return parked_.empty() ? Future<>() : parked_.back().admitted.future();
}

void Outbox::close(const std::exception_ptr& cause) {
  std::list<Parked> dropped;
  {
    const std::scoped_lock lock(mutex_);
    closed_ = cause;
    dropped.swap(parked_);
  }
  for (const Parked& parked : dropped) {
    if (parked.envelope.reply) parked.envelope.reply->fail(cause);
    parked.admitted.fail(cause);
  }
}

}  // namespace stretto::detail::inline runtime
