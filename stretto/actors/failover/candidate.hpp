// A standby coordinator's side of an election. See messages.hpp. Once it has won, it stays to
// answer the agents that come late.
#pragma once

#include <map>
#include <optional>

#include "stretto/actors/failover/messages.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

class Candidate : public Actor {
 public:
  using Accepts = Messages<control::Hail, control::Enlist, control::Vote>;

  /// `outcome` gets the replica to go on from, in its new epoch. If it gets nothing, the hub must
  /// be closed and opened anew, since it admits each agent only once. `seen` lasts from one
  /// election to the next.
  Candidate(Promise<std::optional<control::Replica>> outcome, control::ReplicaVersion& seen)
      : outcome_(std::move(outcome)), seen_(seen) {}

  control::ReplicaVersion handle(control::Hail hail);
  Future<std::int64_t> handle(control::Enlist enlist);
  void handle(control::Vote vote);

 private:
  void on_peer_lost(Rank node, const std::string& reason) override;
  bool is_voter(int agent, std::uint16_t standby_port) const;
  bool is_majority(const control::Electorate& agents) const;

  Promise<std::optional<control::Replica>> outcome_;
  control::ReplicaVersion& seen_;
  std::optional<Timer> deadline_;
  /// These three change only until an epoch is proposed.
  control::Replica newest_;
  std::int64_t promised_ = 0;
  std::map<int, std::uint16_t> enlisted_;
  Promise<std::int64_t> epoch_;
  control::Electorate votes_;
};

}  // namespace stretto::detail::inline actors
