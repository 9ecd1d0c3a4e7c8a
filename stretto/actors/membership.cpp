#include "stretto/actors/membership.hpp"

#include "stretto/actors/heartbeat.hpp"

namespace stretto::detail {
using namespace control;
namespace {

constexpr std::size_t max_message_bytes = std::size_t{64} << 10;
constexpr Duration report_timeout = std::chrono::seconds(10);

class RankActor : public Actor {
 public:
  using Accepts = ToRank;

  RankActor(Promise<Welcome> welcome, Promise<> aborted, std::function<void()> exit)
      : welcome_(std::move(welcome)), aborted_(std::move(aborted)), exit_(std::move(exit)) {}

  void handle(const Abort& abort) {
    aborted_.fail(std::make_exception_ptr(PeerError(abort.cause)));
  }

  void handle(Dismiss /*dismiss*/) { exit_(); }

 private:
  void on_peer_lost(Rank peer, const std::string& reason) override {
    if (peer != coordinator_node) return;
    if (!welcome_.future().ready() || welcome_.future().error()) {
      welcome_.fail(std::make_exception_ptr(Error("cannot join the job: " + reason)));
      return;
    }
    handle(Abort{"the launcher was lost: " + reason});
    grace_ = after(failure_grace, exit_);
  }

  Promise<Welcome> welcome_;
  Promise<> aborted_;
  std::function<void()> exit_;
  Timer grace_;
};

Blame blame_for(const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (const UsageError&) {
    return Blame::usage;
  } catch (const PeerError&) {
    return Blame::peer;
  } catch (const StallError&) {
    return Blame::stall;
  } catch (...) {
    return Blame::own;
  }
}

}  // namespace

Membership::Membership(System& control, Duration beat_interval, std::function<void()> exit)
    : node_(control.rank()),
      coordinator_(control.find<ToCoordinator>(coordinator_node, coordinator_name)),
      address_book_(control.find<ToAddressBook>(coordinator_node, address_book_name)),
      pace_watch_(control.find<Messages<Pace>>(coordinator_node, pace_watch_name)),
      witness_(control.spawn<Witness>(Witness::name)) {
  control.spawn<RankActor>(rank_name, welcome_, aborted_, std::move(exit));
  control.spawn<Heartbeat>("heartbeat", beat_interval);
}

Future<Welcome> Membership::join() {
  // If the request fails, the coordinator is lost, and the actor has the better words for that.
  coordinator_.request(Join{}, while_job_lasts).then([promise = welcome_](const Welcome& welcome) {
    promise.fulfil(welcome);
  });
  return welcome_.future();
}

Future<> Membership::meet(Meet meet) {
  return unless_failed(aborted(), coordinator_.request(meet, while_job_lasts));
}

Future<> Membership::report(const std::exception_ptr& cause) {
  return coordinator_.request(Fail{blame_for(cause), describe(cause).substr(0, max_message_bytes)},
                              report_timeout);
}

void Membership::secured(std::int64_t step) { coordinator_.send(Secured{step}); }

Future<int> Membership::heed() { return coordinator_.request(Heed{}, while_job_lasts); }

Future<> Membership::stopped(int status, const std::string& report) {
  const Stopped stop{status, report.substr(0, max_message_bytes)};
  return unless_failed(aborted(), coordinator_.request(stop, while_job_lasts));
}

void Membership::observe(std::function<FlightRecord()> read) {
  witness_.send(Witness::Observe{std::move(read)});
}

void Membership::publish(std::string address) { address_book_.send(Publish{std::move(address)}); }

// The nodes of one generation are numbered as its ranks are.
Future<std::string> Membership::lookup(Rank rank) {
  const Welcome job = welcome_.future().get();
  return address_book_.request(Lookup{node_ - job.placement.rank + rank}, job.stall_timeout);
}

Future<> unless_failed(const Future<>& failure, const Future<>& work) {
  const Promise<> result;
  failure.on_ready([result, failure] {
    if (failure.error()) result.fail(failure.error());
  });
  result.fulfil_with([&] { return work; });
  return result.future();
}

}  // namespace stretto::detail
