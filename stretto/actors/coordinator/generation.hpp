// One start of a job's ranks: how far each has come, what they wait for, and why they failed. It
// sends nothing and keeps no time. A restart destroys it, and with it all that its ranks have said.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "stretto/actors/coordinator/join_check.hpp"
#include "stretto/actors/coordinator/root_cause.hpp"
#include "stretto/actors/rank_map.hpp"
#include "stretto/launch/hosts/host_setup.hpp"

namespace stretto::detail::inline actors {

class Generation {
 public:
  Generation(Job job, std::vector<Host> hosts, const RankMap& rank_map, int restarts);
  /// Refuses the requests that are still open.
  ~Generation();
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;

  RootCause& root_cause() { return root_cause_; }
  int restarts() const { return restarts_; }

  /// What each host's agent is to start. `facts` are by agent. Throws UsageError.
  std::vector<control::Start> start(const std::vector<HostFacts>& facts);
  bool has_started() const { return !setups_.empty(); }

  Future<control::JoinReply> join(Rank rank, Profile profile);
  /// Whether its ranks cannot work together, which no restart would mend.
  bool is_incompatible() const { return incompatible_; }
  Future<> barrier(Rank rank, control::JobBarrier barrier);
  void exited(const control::Exited& event);
  void disconnected(Rank rank);
  /// Whether every rank that has joined has disconnected.
  bool is_deserted() const { return disconnected_ >= joined_.size(); }
  /// The first rank that has not joined, if any.
  std::optional<Rank> latecomer() const;
  bool has_joined(Rank rank) const { return joined_.contains(rank); }
  /// Whether its ranks would hear an Abort.
  bool is_listening() const { return !latecomer() && std::ssize(left_) < rank_map_.size(); }

  /// Gives the signal that asks the job to stop, once there is one.
  Future<int> await_stop_signal();
  bool stops_gracefully() const { return stops_gracefully_; }
  void ask_to_stop(int signal) { stop_signal_.fulfil(signal); }
  void stopped(Rank rank, const control::Stopped& stop);
  /// Whether any rank has said that the job stops.
  bool is_stopping() const { return !stoppers_.empty(); }
  /// What they have said, unless the job failed before all had.
  std::optional<JobResult> planned_stop() const;

  /// Its ranks are being ended: none meets the others, and nothing they do proves anything.
  void close();
  bool is_closed() const { return closed_; }

 private:
  void check_joined_ranks();
  control::JoinReply join_reply(Rank rank) const;
  Future<> gather();

  /// With this generation's hosts.
  Job job_;
  const RankMap& rank_map_;
  RootCause root_cause_;
  int restarts_;
  std::vector<HostSetup> setups_;
  std::set<Rank> joined_;
  JoinCheck join_check_;
  bool incompatible_ = false;
  /// Of external ranks only: where they turn out to be.
  std::vector<RankPosition> external_rank_places_;
  std::optional<std::string> outside_address_;
  std::set<Rank> left_;
  std::size_t disconnected_ = 0;
  /// The first rank that ended well without joining.
  std::optional<Rank> absentee_;
  Promise<> barrier_;
  int present_ = 0;
  bool stops_gracefully_ = false;
  Promise<int> stop_signal_;
  std::set<Rank> stoppers_;
  JobResult stop_;
  bool closed_ = false;
};

}  // namespace stretto::detail::inline actors
