// The coordinator's side of failover. See messages.hpp. It gives the agents their leases and their
// replicas, and holds back what the coordinator does until enough of them have the state.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>

#include "stretto/actors/failover/messages.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

class Replicator : public Actor {
 public:
  /// Calls `then`, in the order of these messages, once every successor would know the state as it
  /// is now.
  struct Commit {
    static constexpr bool local_only = true;
    std::function<void()> then;
  };
  /// That agent's processes are known to have exited, so it will never vote.
  struct Gone {
    int agent = 0;
  };
  /// Commits the end of the job, and tells the agents. Answered once they have left, or soon.
  struct Conclude {
    int status = 0;
    using Reply = void;
  };
  using Accepts = Messages<control::Renew, Commit, Gone, Conclude>;

  struct Source {
    /// Sets `state` and `uptime`, and as `voters` the agents that have registered.
    std::function<void(control::Replica&)> describe;
    /// Too few agents have renewed. It gets the others' hosts. Nothing is committed afterwards.
    std::function<void(std::vector<std::string> silent_hosts)> depose;
  };

  Replicator(Duration heartbeat_timeout, control::Replica first, Source source);

  Future<control::Lease> handle(control::Renew renew);
  void handle(Commit commit);
  void handle(Gone gone);
  Future<> handle(Conclude conclude);

 private:
  struct Tenant {
    control::ReplicaVersion held;
    /// It follows no other coordinator before this.
    TimePoint bound_until = TimePoint::min();
    TimePoint asked_at;
    std::optional<TimePoint> answered_at;
    std::optional<Promise<control::Lease>> reply;
    bool is_connected = true;
    bool is_gone = false;
  };

  void on_start() override;
  void on_peer_lost(Rank node, const std::string& reason) override;
  void tick();
  void answer(Tenant& tenant);
  void answer_all();
  void publish();
  void publish_soon();
  /// Retires old electorates, and carries out what has been committed.
  void settle();
  /// The greatest value that half of every electorate have reached.
  template <class T, class Value>
  T of_half(T most, Value value) const;
  /// Works out until when half are bound. Returns whether that is still to come.
  bool holds_lease();
  bool is_overdue() const { return !final_status_ && now() >= renew_by_; }
  void watch_lease();
  bool is_deserted() const;

  Duration lease_;
  Duration interval_;
  control::Replica replica_;
  Source source_;
  std::map<int, Tenant> tenants_;
  /// Each with the serial of the first replica that has its state.
  std::deque<std::pair<std::int64_t, std::function<void()>>> commits_;
  /// The serial that first had the present electorates.
  std::int64_t electorates_since_ = 1;
  TimePoint published_at_;
  TimePoint bound_until_;
  /// The last moment at which new leases would reach the agents in time.
  TimePoint renew_by_ = TimePoint::max();
  bool is_deposed_ = false;
  std::optional<int> final_status_;
  Promise<> deserted_;
  std::optional<Timer> publication_;
  Timer tick_;
  Timer expiry_;
};

}  // namespace stretto::detail::inline actors
