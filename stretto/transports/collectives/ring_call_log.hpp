// The CallLog of a real job. Entries go to the next member in batches, one per turn of the loop,
// and are kept only until they match. Word that a member has left goes round the whole ring.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stretto/transports/collectives/watchdog.hpp"

namespace stretto::detail::inline transports {

/// One sequence of entries. Topic 0 is the members' own; others are for transfers between a pair.
struct RingName {
  std::vector<Rank> members;
  std::uint64_t topic = 0;

  auto operator<=>(const RingName&) const = default;
};

class RingCallLog final : public CallLog {
 public:
  /// How far a member may be ahead of its neighbour.
  static constexpr std::size_t max_unmatched = std::size_t{1} << 18;

  RingCallLog(const CollectivesParts& parts, Watchdog& watchdog);

  void record(const std::vector<Rank>& members, Entry entry) override;
  std::uint64_t position(const std::vector<Rank>& members) override;
  Future<Entry> peek(const std::vector<Rank>& members) override;
  Future<> verified() override;

  /// Records the entry. Ready once it has matched.
  Future<> enter(const RingName& name, Entry entry);
  /// What the previous member last did, for the report of a stall.
  std::string last_heard(const RingName& name);
  /// This rank records nothing more.
  void leave();
  /// Fails every wait, now and later.
  void end(const std::exception_ptr& cause);

 private:
  class CallLogActor;
  struct Farewell {
    Rank rank = 0;
    /// How many entries it had recorded.
    std::uint64_t position = 0;
  };
  struct Batch {
    RingName name;
    std::vector<Entry> entries;
    std::optional<Farewell> farewell;
  };
  struct Unmatched {
    Entry entry;
    Promise<> matched;
  };
  struct Ring {
    const RingName* name = nullptr;
    Rank previous = 0;
    Rank next = 0;
    std::uint64_t recorded = 0;
    std::uint64_t heard = 0;
    Entry last_recorded;
    Entry last_heard;
    /// At most one of these two holds anything.
    std::deque<Unmatched> mine;
    std::deque<Entry> theirs;
    /// The one at the lowest position.
    std::optional<Farewell> farewell;
    /// By position.
    std::map<std::uint64_t, Promise<Entry>> peeks;
  };

  Ring& ring_of(const RingName& name);
  Batch& batch_for(const Ring& ring);
  void send_batches();
  void hear(Batch batch);
  void note_farewell(Ring& ring, Farewell farewell);
  void lose(Rank peer, const std::string& reason);
  void compare(Ring& ring);
  void answer_peeks(Ring& ring);
  void diverge(const Entry& one, const Entry& other);
  void fail(std::exception_ptr cause);
  std::exception_ptr loss_of(Rank peer) const;
  Future<> await_matches();

  CollectivesParts parts_;
  Watchdog& watchdog_;
  std::map<RingName, Ring> rings_;
  std::map<RingName, Batch> batches_;
  std::map<Rank, std::string> lost_;
  bool has_left_ = false;
  /// Nothing matches after this.
  bool has_failed_ = false;
  std::exception_ptr cause_;
  /// The actor may outlive the call log, so it holds this weakly.
  std::shared_ptr<RingCallLog*> self_ = std::make_shared<RingCallLog*>(this);
  Scope scope_;
};

}  // namespace stretto::detail::inline transports
