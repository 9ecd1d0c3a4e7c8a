#include "stretto/runtime/mailbox/registry.hpp"

#include <limits>

#include <fmt/format.h>

namespace stretto::detail::inline runtime {

Registry::Registry(Loop& loop, Transport* transport, Rank rank, int size, SystemOptions options)
    : rank_(rank), size_(size), options_(options), router_(*this, transport), scope_(loop) {
  invariant(transport || size == 1, "a system of several ranks has a transport");
}

Registry::~Registry() { end(nullptr); }

std::shared_ptr<Outbox> Registry::outbox(const Address& to) {
  if (to.rank < 0 || to.rank >= size_) {
    throw UsageError(fmt::format("there is no rank {} in a job of {}", to.rank, size_));
  }
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Outbox>& found = outboxes_[to];
  if (!found) {
    found = std::make_shared<Outbox>(*this, to);
    if (end_cause_) found->close(end_cause_);
  }
  return found;
}

std::vector<std::shared_ptr<Outbox>> Registry::outboxes() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Outbox>> all;
  all.reserve(outboxes_.size());
  for (const auto& [address, outbox] : outboxes_) all.push_back(outbox);
  return all;
}

void Registry::reserve(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (end_cause_) std::rethrow_exception(end_cause_);
  if (!names_.insert(name).second) {
    throw UsageError(fmt::format("rank {} already has an actor named {:?}", rank_, name));
  }
}

void Registry::release_name(const ActorCell& cell) {
  loop().assert_on_loop();
  std::erase(top_cells_, &cell);
  const std::scoped_lock lock(mutex_);
  names_.erase(cell.address().name);
}

ActorCell& Registry::cell(const std::string& name) {
  loop().assert_on_loop();
  if (const auto found = cells_.find(name); found != cells_.end()) return found->second;
  ActorCell& made = cells_.try_emplace(name, *this, Address{rank_, name}).first->second;
  if (end_cause_) made.kill(end_cause_);
  return made;
}

void Registry::start(const std::string& name, ActorInstance instance, ActorCell* supervisor) {
  loop().assert_on_loop();
  if (end_cause_) return;
  ActorCell& named = cell(name);
  if (!supervisor) top_cells_.push_back(&named);
  named.start(std::move(instance), supervisor);
}

Future<> Registry::stop(const std::string& name) {
  loop().assert_on_loop();
  return cell(name).stop();
}

void Registry::dispatch(Outbox& outbox, Envelope&& envelope, TimePoint deadline) {
  loop().assert_on_loop();
  if (end_cause_) {
    if (envelope.reply) envelope.reply->fail(end_cause_);
    return;
  }
  const Address& to = outbox.address();
  const std::uint64_t request = envelope.reply ? router_.track(to, envelope, deadline) : 0;
  auto return_credit = [&outbox, bytes = envelope.cost_bytes] { outbox.release(bytes); };
  if (!outbox.is_remote()) {
    outbox.cell().deliver({std::move(envelope), rank_, return_credit});
  } else if (!router_.forward(to, std::move(envelope), request)) {
    return_credit();
  }
}

void Registry::pause_current_actor(const Future<>& wait) {
  loop().assert_on_loop();
  for (auto& [name, cell] : cells_) {
    if (cell.scope() && cell.scope() == Scope::current()) cell.pause(wait);
  }
}

void Registry::report_lost(Rank peer, const std::string& reason) {
  loop().assert_on_loop();
  std::vector<std::shared_ptr<Outbox>> to_peer;
  {
    const std::scoped_lock lock(mutex_);
    auto next = outboxes_.lower_bound({peer, ""});
    for (; next != outboxes_.end() && next->first.rank == peer; ++next) {
      to_peer.push_back(next->second);
    }
  }
  for (const auto& outbox : to_peer) outbox->release(std::numeric_limits<std::size_t>::max());
  for (auto& [name, cell] : cells_) cell.report_lost(peer, reason);
}

void Registry::shut_down(Duration timeout) {
  loop().assert_on_loop();
  shutdown_deadline_ = scope_.after(timeout, [this, timeout] {
    const std::string late = top_cells_.empty()
                                 ? "its last messages to leave"
                                 : fmt::format("{:?} to stop", top_cells_.back()->address().name);
    end(std::make_exception_ptr(TimeoutError(
        fmt::format("rank {} waited {:g} s for {}", rank_, to_seconds(timeout), late))));
  });
  const Future<> drained = drain();
  drained.on_ready(scope_.bind([this, drained] { end(drained.error()); }));
}

Future<> Registry::drain() {
  is_draining_ = true;
  while (!top_cells_.empty()) co_await top_cells_.back()->stop();
  for (const auto& outbox : outboxes()) co_await outbox->drained();
  co_await scope_.submit([] {});  // Envelopes that have left their outbox reach the transport.
  co_await router_.flush();
  for (const auto& [name, cell] : cells_) {
    if (const Delivery* waiting = cell.unclaimed()) {
      throw UsageError(fmt::format("rank {} sent a message to {:?}, which rank {} never spawned",
                                   waiting->from, name, rank_));
    }
  }
}

void Registry::fail(std::exception_ptr cause) {
  scope_.post([this, cause = std::move(cause)] { end(cause); });
}

void Registry::end(const std::exception_ptr& failure) {
  is_draining_ = false;
  if (end_cause_) return;
  loop().assert_on_loop();
  {
    const std::scoped_lock lock(mutex_);
    end_cause_ = failure
                     ? failure
                     : std::make_exception_ptr(Error(fmt::format("rank {} has shut down", rank_)));
  }
  shutdown_deadline_ = {};
  router_.fail_requests(end_cause_);
  while (!top_cells_.empty()) top_cells_.back()->kill(end_cause_);
  for (auto& [name, cell] : cells_) cell.kill(end_cause_);
  for (const auto& outbox : outboxes()) outbox->close(end_cause_);
  failure ? ended_.fail(failure) : ended_.fulfil();
}

}  // namespace stretto::detail::inline runtime
