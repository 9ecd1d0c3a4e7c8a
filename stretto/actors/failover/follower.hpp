// An agent's side of failover. See messages.hpp. An agent lives through one term after another,
// each with a connection, a System and a Follower of its own, and only its Allegiance lasts.
#pragma once

#include <functional>
#include <optional>

#include "stretto/actors/agent/agent.hpp"
#include "stretto/actors/failover/messages.hpp"

namespace stretto::detail::inline actors {

struct Allegiance {
  /// The standby to try in the next term, or nothing if the agent is to exit.
  std::optional<Endpoint> next_standby(Parting parting, TimePoint now);
  void begin_round() {
    tried = 0;
    has_enlisted = false;
  }

  Duration heartbeat_timeout{};
  std::uint16_t standby_port = 0;
  /// Is told whenever the voters may have changed.
  std::function<void(const control::Replica&)> on_voters;

  std::optional<control::Replica> replica;
  TimePoint replicated_at;
  TimePoint renewed_at;
  std::int64_t promised = 0;
  /// How many of the replica's standbys it has tried in this round.
  std::size_t tried = 0;
  /// Whether it has waited in vain at one of them.
  bool has_enlisted = false;
  std::optional<int> final_status;
};

class Follower : public Actor {
 public:
  /// It runs an Agent on `machine` once it has a coordinator. The machine's ranks must be killed
  /// as soon as `parted` is ready.
  Follower(Allegiance& allegiance, Machine& machine, Promise<Parting> parted)
      : allegiance_(allegiance), machine_(machine), parted_(std::move(parted)) {}

 private:
  void on_start() override { supervise(follow()); }
  Future<> follow();
  /// False if the agent passes over this standby.
  Future<bool> vote();
  Future<> renew();
  void expire_after(Duration delay);

  Allegiance& allegiance_;
  Machine& machine_;
  Promise<Parting> parted_;
  Timer expiry_;
};

}  // namespace stretto::detail::inline actors
