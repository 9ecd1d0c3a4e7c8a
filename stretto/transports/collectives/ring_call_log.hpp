// The CallLog of a real job. The members form a ring, and each compares its entries with those of
// the one before it, so all are equal if all neighbours are. Entries go to the next member in
// batches, one per turn of the loop, and are kept only until they match. The news that a member has
// left goes round the whole ring.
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

/// Names one sequence of entries. The topic is the group's identity, or for transfers between a
/// pair, their channel.
struct RingName {
  std::vector<Rank> members;
  std::uint64_t topic = 0;
  /// As in Group. No rank leaves such a ring, and verified() does not wait for it.
  bool is_of_actors = false;

  auto operator<=>(const RingName&) const = default;
};

class RingCallLog final : public CallLog {
 public:
  /// How many entries a member may be ahead of its neighbour: 262,144.
  static constexpr std::size_t max_unmatched = std::size_t{1} << 18;

  RingCallLog(const CollectivesParts& parts, Watchdog& watchdog);

  void set_describer(Describer describer) override;
  void record(const std::vector<Rank>& members, LogEntry entry) override;
  std::uint64_t position(const std::vector<Rank>& members) override;
  Future<LogEntry> peek(const std::vector<Rank>& members) override;
  Future<> verified() override;

  /// Records the entry. Ready once it has matched.
  Future<> append(const RingName& name, LogEntry entry);
  /// What the previous member last did, for the report of a stall.
  std::string describe_neighbour(const RingName& name);
  /// This rank records nothing more.
  void leave();
  /// It records only with these sets of members, and the transfers that their calls make.
  void leave_all_but(std::vector<std::vector<Rank>> groups);
  /// Fails every wait, now and later.
  void end(const std::exception_ptr& cause);

 private:
  class CallLogActor;
  struct Departure {
    Rank rank = 0;
    /// How many entries it had recorded.
    std::uint64_t position = 0;
  };
  struct Batch {
    RingName name;
    std::vector<LogEntry> entries;
    std::optional<Departure> departure;
  };
  struct Unmatched {
    LogEntry entry;
    Promise<> matched;
  };
  struct Ring {
    const RingName* name = nullptr;
    Rank previous = 0;
    Rank next = 0;
    std::uint64_t recorded = 0;
    std::uint64_t received = 0;
    LogEntry last_recorded;
    LogEntry last_received;
    /// The entries that wait for their counterpart. At most one of the two queues holds any.
    std::deque<Unmatched> mine;
    std::deque<LogEntry> theirs;
    /// Of the members that are known to have left, the one that had recorded the fewest entries.
    std::optional<Departure> departure;
    /// By position.
    std::map<std::uint64_t, Promise<LogEntry>> peeks;
  };

  Ring& ring_of(const RingName& name);
  bool has_left(const RingName& name) const;
  void announce_departure();
  Batch& batch_for(const Ring& ring);
  void send_batches();
  void on_batch(Batch batch);
  void note_departure(Ring& ring, Departure departure);
  void on_peer_lost(Rank peer, const std::string& reason);
  void compare(Ring& ring);
  void settle_hopeless_peeks(Ring& ring);
  std::string describe_entry(const LogEntry& entry) const;
  void report_mismatch(const LogEntry& one, const LogEntry& other);
  void fail(std::exception_ptr cause);
  std::exception_ptr loss_of(Rank peer) const;
  Future<> await_matches();

  CollectivesParts parts_;
  Watchdog& watchdog_;
  Describer describe_strategy_;
  std::map<RingName, Ring> rings_;
  std::map<RingName, Batch> batches_;
  std::map<Rank, std::string> lost_;
  bool has_left_ = false;
  std::optional<std::vector<std::vector<Rank>>> stays_in_;
  /// Nothing matches after this.
  bool has_failed_ = false;
  std::exception_ptr cause_;
  /// The actor may outlive the call log, so it holds this weakly.
  std::shared_ptr<RingCallLog*> self_ = std::make_shared<RingCallLog*>(this);
  Scope scope_;
};

}  // namespace stretto::detail::inline transports
