// A fabric that notices a link which carries nothing. It sends a heartbeat to each peer that it has
// had to do with, and counts anything that arrives as one.
//
// A peer is also silent if its loop is blocked, or while one large transfer fills the link. So a
// silence is only a suspicion, until the peer says that it has been sending all along.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/transport.hpp"

namespace stretto::detail::inline transports {

class WatchedLinks final : public Fabric, Transport::Receiver {
 public:
  using Suspect = std::function<void(Rank peer, Duration silence)>;

  WatchedLinks(Loop& loop, std::unique_ptr<Fabric> inner) : loop_(loop), inner_(std::move(inner)) {}

  /// From now on it beats, and calls `suspect` after each beat for each peer that has been silent
  /// for `timeout`.
  void start(Duration interval, Duration timeout, Suspect suspect);
  void stop();
  /// Whether that peer would have heard from this rank in that time, over a link that works.
  bool has_been_sending(Rank peer, Duration silence) const;

  void attach(Transport::Receiver* receiver) override;
  void post(Rank to, Packet packet) override;
  Future<> flush() override { return inner_->flush(); }
  Future<> send(Rank to, Tag tag, Buffer buffer) override;
  Future<> receive(Rank from, Tag tag, Buffer buffer) override;

 private:
  struct Link {
    /// Counted in beats, so that a rank which was itself held up suspects nobody.
    Duration silence{};
    std::size_t largest_bytes = 0;
  };

  void receive(Rank from, Packet packet) override;
  void lose(Rank peer, const std::string& reason) override;
  void replace(Rank peer, const std::string& reason) override;
  const std::shared_ptr<Link>& link_for(Rank peer, std::size_t bytes);
  Duration patience_of(const Link& link) const;
  bool is_on_time() const { return loop_.now() - last_beat_ <= 3 * interval_; }
  void beat();

  Loop& loop_;
  std::unique_ptr<Fabric> inner_;
  Transport::Receiver* receiver_ = nullptr;
  std::map<Rank, std::shared_ptr<Link>> links_;
  Duration interval_{};
  Duration timeout_{};
  Suspect suspect_;
  TimePoint last_beat_;
  /// No beat has been late since then.
  TimePoint steady_since_;
  Timer next_beat_;
};

}  // namespace stretto::detail::inline transports
