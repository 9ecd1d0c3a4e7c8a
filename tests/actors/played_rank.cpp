#include "tests/actors/played_rank.hpp"

#include <csignal>

#include "stretto/actors/snapshots/snapshot_store.hpp"
#include "stretto/launch/exit_status.hpp"
#include "stretto/transports/open.hpp"

namespace stretto::detail {
using namespace control;
namespace {

constexpr std::size_t cells = 23;
/// It is below every signal that stops a job.
constexpr int resize_vote = 1;
constexpr Duration stall_timeout = std::chrono::seconds(8);

}  // namespace

struct PlayedRank::Parts {
  Parts(PlayedRank& self, const Identity& me)
      : link(self.network_.connect(self.process_, me.hub, me.node)),
        control(self.process_.loop, link.get(), me.node, max_nodes),
        membership(control, self.script_.beat_interval, [&self] { self.end({.status = 1}); }),
        fabric(self.data_path_.fabrics[me.rank]),
        system(self.scope_.loop(), &fabric, me.rank, me.size),
        collectives(make_collectives({self.scope_.loop(), system, fabric, *device, timeline,
                                      me.rank, me.size, stall_timeout})) {}

  std::unique_ptr<Transport> link;
  System control;
  Membership membership;
  Fabric& fabric;
  System system;
  std::unique_ptr<Device> device = make_host_device();
  Timeline timeline;
  std::unique_ptr<Collectives> collectives;
};

PlayedRank::PlayedRank(PlayedNetwork& network, const Script& script, Identity identity,
                       std::shared_ptr<Regions> regions, Duration start_time)
    : network_(network),
      script_(script),
      identity_(identity),
      process_(network.spawn(identity.host)),
      data_path_(network.join_data_path(generation(), identity.rank, identity.size, identity.host)),
      regions_(std::move(regions)),
      scope_(data_path_.loops[identity.rank]) {
  scope_.post([this, start_time] { live(start_time); });
}

PlayedRank::~PlayedRank() = default;

Future<> PlayedRank::live(Duration start_time) {
  co_await scope_.sleep(start_time);
  parts_ = std::make_unique<Parts>(*this, identity_);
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
  if (tally.step() < job.resized_after) throw Error("the new hosts cannot see the last step");
  script_.restored(*this, tally.step());
  membership.await_stop_signal().then([this](int signal) { caught_ = signal; });
  // What follows is as a Checkpointer that has no folder does it.
  if (job.most_ranks > 0 && tally.step() > 0) co_await save(tally, *snapshots);
  const bool hears_of_resize = job.most_ranks > 0 && identity_.rank == 0;
  std::optional<Future<bool>> resize;
  if (hears_of_resize) {
    co_await membership.settle();
    resize = membership.await_resize(/*has_declined=*/false);
  }
  while (tally.step() < script_.steps) {
    co_await scope_.sleep(script_.step_time);
    bool is_asked = resize && resize->ready() && !resize->error();
    if (is_asked && resize->get()) {
      resize = membership.await_resize(/*has_declined=*/true);
      is_asked = false;
    }
    const int signal = co_await tally.advance(std::max(caught_, is_asked ? resize_vote : 0));
    const bool is_saved = (signal == resize_vote || tally.step() % script_.snapshot_every == 0) &&
                          co_await save(tally, *snapshots);
    if (signal == resize_vote && is_saved)
      co_await (hears_of_resize ? membership.ready_to_resize(tally.step()) : membership.aborted());
    if (signal == resize_vote && hears_of_resize)
      resize = membership.await_resize(/*has_declined=*/true);
    if (signal <= resize_vote) continue;
    co_await membership.stopped(status_of_signal(signal), "saved");
    co_return status_of_signal(signal);
  }
  const bool is_right = co_await tally.is_right();
  script_.finished(*this, is_right && tally.step() == script_.steps);
  co_return 0;
}

Future<bool> PlayedRank::save(Tally& tally, Snapshots& snapshots) {
  script_.saving(*this, tally.step());
  if (!co_await tally.save(snapshots)) co_return false;
  script_.saved(*this, tally.step());
  parts_->membership.committed(tally.step());
  co_return true;
}

void PlayedRank::end(Exit exit) {
  if (!is_running()) return;
  network_.kill(process_);
  data_path_.loops[identity_.rank].freeze();
  data_path_.fabrics[identity_.rank].die();
  exit_.fulfil(exit);
}

void PlayedRank::signal(int number) {
  if (number == SIGKILL || !frozen_) end({.signal = number});
}

void PlayedRank::freeze() {
  frozen_ = true;
  process_.loop.freeze();
  data_path_.loops[identity_.rank].freeze();
}

void PlayedRank::thaw() {
  frozen_ = false;
  if (!is_running()) return;
  process_.loop.thaw();
  data_path_.loops[identity_.rank].thaw();
}

}  // namespace stretto::detail
