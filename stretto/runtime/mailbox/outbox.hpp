// The sending end of one mailbox, with credit-based flow control. An envelope leaves while this
// rank has less than a mailbox's capacity unhandled there. The rest are parked, in order, until
// credit comes back. Any thread may send.
#pragma once

#include <atomic>
#include <list>
#include <mutex>

#include "stretto/runtime/actor_ref.hpp"
#include "stretto/runtime/loop.hpp"

namespace stretto::detail::inline runtime {

class ActorCell;
class Registry;

class Outbox final : public Port, public std::enable_shared_from_this<Outbox> {
 public:
  Outbox(Registry& registry, Address to);

  const Address& address() const override { return to_; }
  bool is_remote() const override { return remote_; }
  Future<> send(Envelope envelope) override;

  // These three assert that they are called on the loop.

  /// The cell that its envelopes go to. Only an outbox to this rank has one.
  ActorCell& cell();
  /// Returns credit, because envelopes of this cost have been handled.
  void release(std::size_t cost_bytes);
  /// Ready once all the envelopes that are parked now have left.
  Future<> drained();
  /// Sending throws `cause` from now on, and never touches the registry. Call it on the loop, or on
  /// an outbox that no other thread has seen yet.
  void close(const std::exception_ptr& cause);

 private:
  struct Parked {
    std::uint64_t id;
    Envelope envelope;
    TimePoint deadline;
    Promise<> admitted;
    Timer expiry;
  };

  void admit(Envelope&& envelope, TimePoint deadline);
  void start_expiry(std::uint64_t id);
  void expire(std::uint64_t id);

  Registry& registry_;
  const Address to_;
  const bool remote_;
  ActorCell* cell_ = nullptr;
  /// Envelopes for another rank that the loop has yet to take.
  std::atomic<std::size_t> posted_ = 0;

  std::mutex mutex_;
  std::size_t unhandled_bytes_ = 0;
  std::list<Parked> parked_;
  std::uint64_t next_id_ = 0;
  /// Only the loop's thread writes it, and so may read it freely.
  std::exception_ptr closed_;
};

}  // namespace stretto::detail::inline runtime
