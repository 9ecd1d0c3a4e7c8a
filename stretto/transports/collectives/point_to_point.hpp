// Tagged sends and receives on host memory. They stand outside the order of a group's calls, so
// none waits behind another, and they are matched here and not in the call log.
//
// A sender offers its message to the receiver, and starts the transfer. The receiver pairs offers
// with receives, and answers once it has the bytes. A send is open until that answer, which bounds
// the offers that a receiver holds.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <variant>

#include "stretto/transports/collectives/watchdog.hpp"

namespace stretto::detail::inline transports {

class PointToPoint {
 public:
  PointToPoint(const CollectivesParts& parts, Watchdog& watchdog);

  Future<> send(const Group& group, TaggedMessage message);
  Future<Rank> receive(const Group& group, TaggedMessage message);
  std::uint64_t sent_bytes() const { return sent_bytes_; }

  /// Tells the ranks that send to this one or receive from it, now or later, not to wait.
  void leave();
  /// Fails every message, now and later.
  void end(const std::exception_ptr& cause);

 private:
  class PointToPointActor;

  /// A group's hash, and a tag.
  using Key = std::pair<std::uint64_t, int>;

  struct Offer {
    Key key;
    /// Counts the sender's offers.
    std::uint64_t number = 0;
    std::uint64_t bytes = 0;
    std::string label;
  };
  struct Received {
    std::uint64_t number = 0;
  };
  /// The sender of this has posted its first receive from the other rank.
  struct Expecting {};
  struct Left {};
  struct Notice {
    std::variant<Expecting, Offer, Received, Left> news;
  };

  /// A send or a receive of this rank's.
  struct Open {
    bool is_send = false;
    TaggedMessage message;
    /// For a receive that names no rank, all who could send it.
    std::vector<Rank> senders;
    /// Gives the peer.
    Promise<Rank> done;
    std::optional<Watchdog::Watch> watch;
  };
  using OpenPointer = std::shared_ptr<Open>;

  OpenPointer open(const Group& group, TaggedMessage message, bool is_send);
  static void settle(Open& open, const std::exception_ptr& error);
  void pair(const OpenPointer& receive, Rank from, Offer offer);
  Future<> fetch(const TaggedMessage& wanted, Offer offer);
  void notify(Rank peer, Notice notice);
  void on_notice(Rank from, Notice notice);
  void on_offer(Rank from, Offer offer);
  /// `what` completes "rank 2 ...".
  void on_gone(Rank peer, const std::string& what);
  bool is_hopeless(const Open& open) const;
  std::exception_ptr absence(const Open& open) const;
  std::string describe_wait(const Open& open) const;

  CollectivesParts parts_;
  Watchdog& watchdog_;
  /// By the number of the offer.
  std::map<std::uint64_t, OpenPointer> sends_;
  std::uint64_t offers_made_ = 0;
  /// These two hold what has not been paired yet. Of one key, the oldest comes first.
  std::multimap<Key, OpenPointer> receives_;
  std::multimap<Key, std::pair<Rank, Offer>> offers_;
  /// The ranks that this one has had anything to do with.
  std::set<Rank> contacts_;
  std::map<Rank, std::string> gone_;
  std::uint64_t sent_bytes_ = 0;
  bool has_left_ = false;
  std::exception_ptr cause_;
  /// The actor may outlive this object, so it holds this weakly.
  std::shared_ptr<PointToPoint*> self_ = std::make_shared<PointToPoint*>(this);
  Scope scope_;
};

}  // namespace stretto::detail::inline transports
