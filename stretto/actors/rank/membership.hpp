// A rank's client of the coordinator. It lives on a System of its own, so that heartbeats and the
// news of a failure never wait for the rank's other work. Any thread may call it.
#pragma once

#include <functional>
#include <optional>

#include "stretto/actors/diagnosis/flight_record_server.hpp"
#include "stretto/actors/diagnosis/work_time.hpp"
#include "stretto/actors/protocol.hpp"
#include "stretto/actors/snapshots/common_step.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/transports/directory.hpp"

namespace stretto::detail::inline actors {

/// What an externally launched rank must do for itself, since no agent watches it and no launcher
/// of Stretto's reports for it.
struct ExternalRankDuties {
  /// Silence after which the coordinator counts as lost.
  Duration heartbeat_timeout{};
  /// Prints the report, if the coordinator is no longer there to print it.
  std::function<void(const std::string& cause)> report;
};

class Membership final : public Directory {
 public:
  /// `exit` is called at once if the coordinator evicts the rank, and after a short grace period if
  /// the coordinator is lost once the rank has joined. An external rank also calls it, after the
  /// grace period, on any failure of the job.
  Membership(System& control, Duration beat_interval, std::function<void()> exit,
             std::optional<ExternalRankDuties> external_rank = {});

  /// Ready once every rank has joined. The calls below may be made only after that. If the job
  /// fails first, it fails as aborted() does.
  Future<control::JoinReply> join(Profile profile);
  /// Ready once every rank has reached the same barrier. Fails as aborted() does.
  Future<> barrier(control::JobBarrier barrier);
  /// Reports this rank's failure. Ready once the coordinator knows of it. For an external rank, it
  /// is ready only once the report has been printed, so that the process may exit.
  Future<> report(const std::exception_ptr& cause);
  /// Fails with a PeerError that holds the first cause, if the job fails. It never succeeds.
  Future<> aborted() const { return aborted_.future(); }

  /// For rank 0 of the back end's job: lets the ranks that stay go on without the coordinator.
  Future<> retire_coordinator();

  void committed(std::int64_t step);
  void stepped(const control::Stepped& progress) { coordinator_.send(progress); }
  /// Fails as aborted() does.
  Future<> settle();
  Future<bool> await_resize(bool has_declined);
  /// It never succeeds, and fails as aborted() does.
  Future<> ready_to_resize(std::int64_t step);
  /// Gives the signal that asks the job to stop, if one ever does.
  Future<int> await_stop_signal();
  /// Ready once the coordinator knows.
  Future<> stopped(int status, const std::string& report);

  /// Waits for CommonStep's answer, and throws as aborted() does.
  template <class Request>
  Request::Reply ask_common_step(const Request& request);

  /// `read` is called on the control thread, when the coordinator asks where this rank is.
  void observe(std::function<FlightRecord()> read);
  /// `hear` is called on the control thread, for each independent rank that has ended or will end.
  void follow_successions(std::function<void(const Succession&)> hear);
  void report_work_time(const WorkTime& work_time) { straggler_detector_.send(work_time); }

  void publish(std::string address) override;
  Future<std::string> lookup(Rank rank) override;

 private:
  System& control_;
  ActorRef<control::ToCoordinator> coordinator_;
  ActorRef<Messages<control::Retire>> embedded_coordinator_;
  ActorRef<control::ToAddressBook> address_book_;
  ActorRef<Messages<WorkTime>> straggler_detector_;
  ActorRef<CommonStep> common_step_;
  ActorRef<FlightRecordServer> flight_record_server_;
  Promise<control::JoinReply> join_reply_;
  Promise<> aborted_;
  Promise<> left_;
  Promise<std::shared_ptr<const control::Retired>> retired_;
  bool is_external_rank_;
};

/// Settles as `work` does, unless `failure` fails first.
Future<> unless_failed(const Future<>& failure, const Future<>& work);

template <class Request>
Request::Reply Membership::ask_common_step(const Request& request) {
  const auto reply = common_step_.request(request, control::while_job_lasts);
  unless_failed(aborted(), reply.then([](const Request::Reply& /*value*/) {})).get();
  return reply.get();
}

}  // namespace stretto::detail::inline actors
