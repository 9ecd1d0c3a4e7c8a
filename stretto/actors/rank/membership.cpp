#include "stretto/actors/rank/membership.hpp"

#include <fmt/format.h>

#include "stretto/actors/diagnosis/wrong_result.hpp"
#include "stretto/actors/heartbeat.hpp"

namespace stretto::detail::inline actors {
using namespace control;
namespace {

constexpr std::size_t max_message_bytes = std::size_t{64} << 10;
constexpr Duration report_timeout = std::chrono::seconds(10);

class RankActor : public Actor {
 public:
  struct Follow {
    static constexpr bool local_only = true;
    std::function<void(const Succession&)> hear;
  };
  using Accepts = Messages<Abort, Succession, Follow, Retired, Beat, Evict>;

  struct Bindings {
    Promise<JoinReply> join_reply;
    Promise<> aborted;
    Promise<> left;
    Promise<std::shared_ptr<const Retired>> retired;
    std::function<void()> exit;
    std::optional<ExternalRankDuties> external_rank;
  };

  RankActor(Bindings bindings, Duration beat_interval)
      : bindings_(std::move(bindings)), liveness_tracker_(beat_interval) {}

  void handle(const Abort& abort) {
    if (bindings_.external_rank) leave_soon();
    const auto cause = std::make_exception_ptr(PeerError(abort.cause));
    bindings_.aborted.fail(cause);
    bindings_.join_reply.fail(cause);
  }

  void handle(Succession succession) {
    if (hear_) return hear_(succession);
    unheard_[succession.rank] = std::move(succession);
  }

  void handle(Follow follow) {
    hear_ = std::move(follow.hear);
    for (const auto& [rank, succession] : std::exchange(unheard_, {})) hear_(succession);
  }

  void handle(Retired retired) {
    bindings_.retired.fulfil(std::make_shared<const Retired>(std::move(retired)));
    bindings_.left.fulfil();
  }

  void handle(Evict /*evict*/) { bindings_.exit(); }

  void handle(Beat /*beat*/) {
    liveness_tracker_.expect(coordinator_node, bindings_.external_rank->heartbeat_timeout);
  }

 private:
  void on_start() override {
    if (!bindings_.external_rank) return;
    handle(Beat{});
    tick();
  }

  void tick() {
    if (!liveness_tracker_.tick().empty()) {
      lose_embedded_coordinator(
          fmt::format("has been silent for {:g} s; see --heartbeat-timeout",
                      to_seconds(bindings_.external_rank->heartbeat_timeout)));
    }
    tick_ = after(liveness_tracker_.interval(), [this] { tick(); });
  }

  void on_peer_lost(Rank peer, const std::string& reason) override {
    if (peer != coordinator_node) return;
    if (bindings_.external_rank) return lose_embedded_coordinator("was lost: " + reason);
    if (!bindings_.join_reply.future().ready() || bindings_.join_reply.future().error()) {
      bindings_.join_reply.fail(std::make_exception_ptr(Error("cannot join the job: " + reason)));
      return;
    }
    handle(Abort{"the launcher was lost: " + reason});
    leave_soon();
  }

  // Losing rank 0 is no failure once it has retired, or all ranks have left or been told to abort.
  void lose_embedded_coordinator(const std::string& what) {
    if (bindings_.left.future().ready() || bindings_.aborted.future().ready()) return;
    const std::string cause = "rank 0, which coordinates the job, " + what;
    bindings_.external_rank->report(cause);
    handle(Abort{cause});
  }

  void leave_soon() {
    if (!grace_) grace_ = after(failure_grace, bindings_.exit);
  }

  Bindings bindings_;
  LivenessTracker liveness_tracker_;
  std::function<void(const Succession&)> hear_;
  std::map<Rank, Succession> unheard_;
  Timer tick_;
  std::optional<Timer> grace_;
};

Fail failure_from(const std::exception_ptr& cause) {
  std::string message = message_of(cause).substr(0, max_message_bytes);
  try {
    std::rethrow_exception(cause);
  } catch (const UsageError&) {
    return {Blame::usage, std::move(message)};
  } catch (const PeerError&) {
    return {Blame::peer, std::move(message)};
  } catch (const WrongResultError& wrong) {
    return {.message = wrong.finding, .culprit = wrong.culprit};
  } catch (const StallError& stall) {
    return {Blame::stall, std::move(message), stall.own_timeout};
  } catch (...) {
    return {Blame::own, std::move(message)};
  }
}

}  // namespace

Membership::Membership(System& control, Duration beat_interval, std::function<void()> exit,
                       std::optional<ExternalRankDuties> external_rank)
    : control_(control),
      coordinator_(control.find<ToCoordinator>(coordinator_node, coordinator_name)),
      embedded_coordinator_(control.find<Messages<Retire>>(coordinator_node, coordinator_name)),
      address_book_(control.find<ToAddressBook>(coordinator_node, address_book_name)),
      straggler_detector_(
          control.find<Messages<WorkTime>>(coordinator_node, straggler_detector_name)),
      common_step_(control.find<CommonStep>(coordinator_node, common_step_name)),
      flight_record_server_(control.spawn<FlightRecordServer>(FlightRecordServer::name)),
      is_external_rank_(external_rank.has_value()) {
  control.spawn<RankActor>(rank_name,
                           RankActor::Bindings{join_reply_, aborted_, left_, retired_,
                                               std::move(exit), std::move(external_rank)},
                           beat_interval);
  control.spawn<Heartbeat>("heartbeat", beat_interval);
}

Future<JoinReply> Membership::join(Profile profile) {
  // If the request fails, the coordinator is lost, and RankActor reports that with a better
  // message.
  coordinator_.request(Join{std::move(profile)}, while_job_lasts)
      .then([promise = join_reply_](const JoinReply& join_reply) { promise.fulfil(join_reply); });
  return join_reply_.future();
}

Future<> Membership::barrier(JobBarrier barrier) {
  const Future<> met = coordinator_.request(barrier, while_job_lasts);
  if (barrier.last) met.then([left = left_] { left.fulfil(); });
  return unless_failed(aborted(), met);
}

Future<> Membership::report(const std::exception_ptr& cause) {
  Future<> known = coordinator_.request(failure_from(cause), report_timeout);
  if (!is_external_rank_ || left_.future().ready()) return known;
  const Promise<> reported;
  for (const Future<>& end : {aborted(), left_.future()}) {
    end.on_ready([reported] { reported.fulfil(); });
  }
  return reported.future();
}

Future<> Membership::retire_coordinator() {
  return embedded_coordinator_.request(Retire{}, while_job_lasts);
}

void Membership::committed(std::int64_t step) { coordinator_.send(Committed{step}); }

Future<> Membership::settle() {
  return unless_failed(aborted(), coordinator_.request(Settle{}, while_job_lasts));
}

Future<bool> Membership::await_resize(bool has_declined) {
  return coordinator_.request(AwaitResize{has_declined}, while_job_lasts);
}

Future<> Membership::ready_to_resize(std::int64_t step) {
  return unless_failed(aborted(), coordinator_.request(ReadyToResize{step}, while_job_lasts));
}

Future<int> Membership::await_stop_signal() {
  return coordinator_.request(AwaitStopSignal{}, while_job_lasts);
}

Future<> Membership::stopped(int status, const std::string& report) {
  const Stopped stop{status, report.substr(0, max_message_bytes)};
  return unless_failed(aborted(), coordinator_.request(stop, while_job_lasts));
}

void Membership::observe(std::function<FlightRecord()> read) {
  flight_record_server_.send(FlightRecordServer::Observe{std::move(read)});
}

void Membership::follow_successions(std::function<void(const Succession&)> hear) {
  control_.find<RankActor>(control_.rank(), rank_name).send(RankActor::Follow{std::move(hear)});
}

void Membership::publish(std::string address) { address_book_.send(Publish{std::move(address)}); }

// The processes of one generation have consecutive node numbers on the control network.
Future<std::string> Membership::lookup(Rank rank) {
  if (const auto retired = retired_.future(); retired.ready()) {
    return make_ready_future(retired.get()->addresses.at(rank));
  }
  const JoinReply job = join_reply_.future().get();
  return address_book_.request(Lookup{control_.rank() - job.own_process() + rank},
                               job.stall_timeout);
}

Future<> unless_failed(const Future<>& failure, const Future<>& work) {
  const Promise<> result;
  failure.on_ready([result, failure] {
    if (failure.error()) result.fail(failure.error());
  });
  result.fulfil_with([&] { return work; });
  return result.future();
}

}  // namespace stretto::detail::inline actors
