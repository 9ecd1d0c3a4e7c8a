// The actor that watches a job's ranks, and ends them all on the first failure. This is where a
// lost rank is noticed: by its silence (tick), its closed connection (on_peer_lost) or its own
// report.
//
// All that it knows is one JobState, whose phases job_state.hpp lists. This class adds the messages
// and the timers. How ranks are started and ended is left to its virtual functions, which
// ManagedCoordinator implements with Stretto's agents, and ExternalCoordinator for ranks that
// another launcher has started.
//
// Each rank has a node number that no other ever gets, so a message from a rank of an earlier
// generation is recognised, and changes nothing.
#pragma once

#include "stretto/actors/coordinator/address_book.hpp"
#include "stretto/actors/coordinator/job_state.hpp"
#include "stretto/actors/diagnosis/outages.hpp"
#include "stretto/actors/diagnosis/stall_diagnoser.hpp"
#include "stretto/actors/faults/injector.hpp"
#include "stretto/actors/printer.hpp"

namespace stretto::detail::inline actors {

class Coordinator : public Actor {
 public:
  virtual void handle(control::Beat beat);
  virtual Future<control::JoinReply> handle(control::Join join);
  virtual Future<> handle(control::JobBarrier barrier);
  virtual Future<> handle(control::Fail failure);
  void handle(control::Committed progress);
  Future<int> handle(control::AwaitStopSignal request);
  void handle(const control::Stopped& stop);

 protected:
  /// Fulfils `done` once it has printed its report.
  Coordinator(Job job, Console& console, Promise<JobResult> done);

  /// Takes the new generation from `starting` to `running`, now or later.
  virtual void start_ranks() = 0;
  /// What a rank is told once all have joined.
  virtual control::JoinReply join_reply(Rank rank) = 0;
  /// The root cause is known: enters `stopping`, and ends the ranks.
  virtual void abort_ranks() = 0;
  /// A node has been silent for too long. `what` completes "rank 2 (node1) ...".
  virtual void on_silence(Rank node, const std::string& what);
  /// A node's connection has closed.
  virtual void on_disconnect(Rank node, const std::string& reason);
  /// Acts on whatever has just been learned.
  virtual void review();
  /// The root cause is this outage. Keeps the next generation away from it, if that is possible.
  virtual void avoid(const Outage& /*outage*/) {}
  /// Ready once nothing can take back the result in `state_`.
  virtual Future<> commit_result() { return {}; }

  Generation& generation() { return state_.generation; }
  const RankMap& rank_map() const { return state_.generation.rank_map; }
  RootCause& root_cause() { return state_.generation.root_cause; }
  /// Nothing if that node is a rank or the coordinator.
  std::optional<int> agent_at(Rank node) const;
  /// Refuses the request of a rank of an earlier generation.
  Rank sending_rank() const;
  /// Completes "rank 2 (node1) ..." for one that has missed its heartbeats.
  std::string describe_silence() const;

  /// Tells a rank that the job has given up on it.
  void evict(Rank node);
  /// Tells every rank the root cause, so that it unwinds.
  void send_abort();
  /// Lets the ranks go on, if all have come to the barrier.
  void open_barrier();
  void ask_ranks_to_save(int signal) { waits_->stop_signal.fulfil(signal); }
  /// Calls abort_ranks(), unless they are being ended already or must stay for a diagnosis.
  void abort();
  /// Drops all that is left of the last generation, and starts the ranks of the one in `state_`.
  void begin_generation();
  /// Enters `finished`, and prints the report.
  Future<> finish(JobResult result);

  const Job job_;
  Console& console_;
  Promise<JobResult> done_;
  JobState state_;
  ActorRef<Printer> printer_;

 private:
  /// The open requests and the timers of one generation.
  struct OpenWaits {
    /// Refuses the requests.
    ~OpenWaits();

    Promise<> barrier;
    Promise<int> stop_signal;
    /// Failed ranks wait for it, so that they are still there to be asked.
    Future<> diagnosis;
    std::optional<Timer> join_deadline;
    std::optional<Timer> suspicion;
  };

  void on_start() override;
  void on_peer_lost(Rank node, const std::string& reason) override;

  Future<> wait_at_barrier(Rank rank);
  void tick();
  void on_outage(const Outage& outage);
  /// Improves the root cause's report with the ranks' flight records.
  Future<> diagnose(std::optional<Rank> silent, std::optional<Duration> own_timeout = {});

  std::unique_ptr<OpenWaits> waits_;
  ActorRef<AddressBook> address_book_;
  ActorRef<Injector> injector_;
  ActorRef<StallDiagnoser> diagnoser_;
  Timer tick_;
};

}  // namespace stretto::detail::inline actors
