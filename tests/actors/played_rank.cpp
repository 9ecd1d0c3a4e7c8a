#include "tests/actors/played_rank.hpp"

#include <csignal>

#include "stretto/actors/snapshots/snapshot_store.hpp"
#include "stretto/launch/exit_status.hpp"
#include "stretto/transports/open.hpp"
#include "stretto/transports/sim/subnet.hpp"

namespace stretto::detail {
using namespace control;
namespace {

constexpr std::size_t cells = 23;
constexpr Duration stall_timeout = std::chrono::seconds(8);

}  // namespace

struct PlayedRank::Parts {
  Parts(PlayedRank& self, Simulation& simulation, const Identity& me)
      : control(simulation.loop(me.node), &simulation.fabric(me.node), me.node, simulation.size()),
        membership(control, self.script_.beat_interval, [&self] { self.end({.status = 1}); }),
        fabric(simulation.fabric(self.data_node()), self.data_node() - me.rank, me.size),
        system(self.scope_.loop(), &fabric, me.rank, me.size),
        collectives(make_collectives({self.scope_.loop(), system, fabric, *device, timeline,
                                      me.rank, me.size, stall_timeout})) {}

  System control;
  Membership membership;
  Subnet fabric;
  System system;
  std::unique_ptr<Device> device = make_host_device();
  Timeline timeline;
  std::unique_ptr<Collectives> collectives;
};

PlayedRank::PlayedRank(Simulation& simulation, const Script& script, Identity identity,
                       std::shared_ptr<Regions> regions, Duration start_time)
    : simulation_(simulation),
      script_(script),
      identity_(identity),
      regions_(std::move(regions)),
      scope_(simulation.loop(data_node())) {
  scope_.post([this, start_time] { live(start_time); });
}

PlayedRank::~PlayedRank() = default;

Future<> PlayedRank::live(Duration start_time) {
  co_await scope_.sleep(start_time);
  parts_ = std::make_unique<Parts>(*this, simulation_, identity_);
  Membership& membership = parts_->membership;
  const Future<> aborted = membership.aborted();
  aborted.on_ready(scope_.bind([this, aborted] { parts_->system.fail(aborted.error()); }));
  std::exception_ptr cause;
  try {
    const int status = co_await train(co_await membership.join({}));
    co_await parts_->collectives->close();
    co_await membership.barrier({});
    co_await shut_down(parts_->system, stall_timeout);
    co_await membership.barrier({.last = true});
    co_return end({.status = status});
  } catch (const Error&) {
    cause = std::current_exception();
  }
  membership.report(cause).on_ready(scope_.bind([this] { end({.status = 1}); }));
}

Future<int> PlayedRank::train(JoinReply job) {
  Membership& membership = parts_->membership;
  Tally tally(*parts_->collectives, job.position, cells);
  std::shared_ptr<Snapshots> snapshots =
      make_snapshots(*parts_->collectives, regions_, job.position, tally.members(), job.restarts);
  if (script_.wrap) snapshots = script_.wrap(snapshots);
  co_await tally.restore(*snapshots);
  script_.restored(*this, tally.step());
  membership.await_stop_signal().then([this](int signal) { caught_ = signal; });

  while (tally.step() < script_.steps) {
    co_await scope_.sleep(script_.step_time);
    const int signal = co_await tally.advance(caught_);
    if (tally.step() % script_.snapshot_every == 0) {
      script_.saving(*this, tally.step());
      if (co_await tally.save(*snapshots)) {
        script_.saved(*this, tally.step());
        membership.committed(tally.step());
      }
    }
    if (signal == 0) continue;
    co_await membership.stopped(status_of_signal(signal), "saved");
    co_return status_of_signal(signal);
  }
  const bool is_right = co_await tally.is_right();
  script_.finished(*this, is_right && tally.step() == script_.steps);
  co_return 0;
}

void PlayedRank::end(Exit exit) {
  if (!is_running()) return;
  simulation_.kill(identity_.node);
  simulation_.kill(data_node());
  exit_.fulfil(exit);
}

void PlayedRank::signal(int number) {
  if (number == SIGKILL || !frozen_) end({.signal = number});
}

void PlayedRank::freeze() {
  frozen_ = true;
  simulation_.freeze(identity_.node);
  simulation_.freeze(data_node());
}

void PlayedRank::thaw() {
  frozen_ = false;
  simulation_.thaw(identity_.node);
  simulation_.thaw(data_node());
}

}  // namespace stretto::detail
