// A fabric whose links an injected fault can delay, slow or cut. Order on a link is kept.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/transport.hpp"

namespace stretto::detail::inline transports {

struct LinkFault {
  std::vector<Rank> peers;
  /// What is sent within this time from now leaves only when it is over.
  Duration pause{};
  /// All that is sent from now on takes this much longer.
  Duration latency{};
  /// Nothing passes either way, and neither side is told.
  bool cuts = false;
};

class FaultyLinks final : public Fabric, Transport::Receiver {
 public:
  FaultyLinks(Loop& loop, std::unique_ptr<Fabric> inner) : loop_(loop), inner_(std::move(inner)) {}

  void impair(const LinkFault& fault);

  void attach(Transport::Receiver* receiver) override;
  void post(Rank to, Packet packet) override;
  Future<> flush() override;
  Future<> send(Rank to, Tag tag, Buffer buffer) override;
  Future<> receive(Rank from, Tag tag, Buffer buffer) override;

 private:
  struct Link {
    TimePoint paused_until;
    Duration latency{};
    /// Oldest first, each with the time at which it may leave.
    std::deque<std::pair<TimePoint, std::function<void()>>> held;
    Timer release;
  };

  void receive(Rank from, Packet packet) override;
  void lose(Rank peer, const std::string& reason) override;
  void replace(Rank peer, const std::string& reason) override;

  void carry(Rank to, std::function<void()> leave);
  void release_due(Link& link);
  Future<> never() { return unanswered_.emplace_back().future(); }

  Loop& loop_;
  std::unique_ptr<Fabric> inner_;
  Transport::Receiver* receiver_ = nullptr;
  std::map<Rank, Link> links_;
  std::set<Rank> cut_;
  std::vector<Promise<>> unanswered_;
};

}  // namespace stretto::detail::inline transports
