#include "stretto/actors/rank/rank_runtime.hpp"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>

#include <unistd.h>

#include "stretto/actors/external/rendezvous.hpp"
#include "stretto/actors/faults/cuttable_link.hpp"
#include "stretto/actors/faults/executor.hpp"
#include "stretto/actors/rank/membership.hpp"
#include "stretto/actors/snapshots/shared_regions.hpp"
#include "stretto/actors/snapshots/snapshot_store.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/launch/rendezvous/credentials.hpp"
#include "stretto/transports/open.hpp"
#include "stretto/transports/ucx/ucx_fabric.hpp"

namespace stretto::detail {
namespace {

// The control thread, and all that lives on it.
struct Control {
  Control(const Ticket& ticket, std::optional<GuestDuties> guest)
      : link(loop, make_spoke(loop, ticket.star, ticket.node), ticket.star.link_timeout),
        system(loop, &link, ticket.node, ticket.star.nodes),
        membership(system, ticket.beat_interval, [] { std::_Exit(1); }, std::move(guest)) {
    loop.start("stretto-control");
  }
  ~Control() { loop.stop(); }

  AsioLoop loop;
  CuttableLink link;
  System system;
  Membership membership;
};

class LoneDirectory final : public Directory {
 public:
  void publish(std::string address) override { address_.fulfil(std::move(address)); }
  Future<std::string> lookup(Rank /*rank*/) override { return address_.future(); }

 private:
  Promise<std::string> address_;
};

GpuRequest gpu_for(const control::Welcome& job, const std::optional<Guest>& guest) {
  const bool has_own = guest && guest->has_own_gpu;
  return {.index = has_own ? 0 : job.placement.local_rank,
          .rank = job.placement.rank,
          .interface = job.single_host ? "lo" : job.interface,
          .is_bound_by_slurm = has_own && guest->launcher == "srun"};
}

// The loop thread, and all that lives on it.
struct Work {
  Work(std::unique_ptr<Device> opened, const control::Welcome& job, Directory& directory)
      : device(std::move(opened)),
        fabric(make_ucx_fabric(
            loop, directory,
            {job.placement.rank, job.placement.size, job.single_host, job.interface})),
        system(loop, fabric.get(), job.placement.rank, job.placement.size),
        collectives(make_collectives({loop, system, *fabric, *device, timeline, job.placement.rank,
                                      job.placement.size, job.stall_timeout})) {}
  ~Work() { loop.stop(); }

  AsioLoop loop;
  Timeline timeline;
  std::unique_ptr<Device> device;
  std::unique_ptr<Fabric> fabric;
  System system;
  std::unique_ptr<Collectives> collectives;
  /// A scope cannot cancel itself, so this one does it for the users'.
  Scope own{loop};
  Scope users{loop};
};

template <class E>
struct ReportedError : E, Reported {
  using E::E;
};

}  // namespace

struct Node::Parts {
  ~Parts() {
    // Each thread calls into the other's objects, so both stop before any is destroyed.
    if (work) work->loop.stop();
    if (control) control->loop.stop();
  }

  void join(const Ticket& ticket, Profile profile, std::optional<GuestDuties> guest = {}) {
    profile.hub_address = ticket.star.hub.address;
    try {
      job = control.emplace(ticket, std::move(guest)).membership.join(std::move(profile)).get();
    } catch (const PeerError& error) {
      throw ReportedError<PeerError>(error.what());
    }
  }

  void join_as_guest(const Guest& guest, Profile profile) {
    const auto report = [](const std::string& cause) {
      write_all(STDERR_FILENO, "stretto: " + cause + "\n");
    };
    join(rendezvous.emplace(guest).ticket(), std::move(profile),
         GuestDuties{guest.heartbeat_timeout, report});
    job = rendezvous->conclude(job);
  }

  Directory& directory() {
    if (control) return control->membership;
    return lone_directory;
  }

  // A failure on either side becomes one on the other.
  void connect_failures() {
    const Future<> ended = work->system.ended();
    ended.on_ready(work->own.bind([this, ended] {
      if (!ended.error()) return;
      if (control) control->membership.report(ended.error());
      work->users.cancel(ended.error());
    }));
    if (!control) return;
    const Future<> aborted = control->membership.aborted();
    aborted.on_ready(work->own.bind([this, aborted] { work->system.fail(aborted.error()); }));
  }

  // Only the loop thread drives UCX and NCCL, so holding it silences every kind of data path.
  void cut_link() {
    control->loop.post([this] { control->link.cut(); });
    work->loop.post([aborted = control->membership.aborted()] {
      const Promise<> over;
      aborted.on_ready([over] { over.fulfil(); });
      over.future().get();
    });
  }

  bool report(const std::exception_ptr& cause) {
    if (!control) return false;
    try {
      control->membership.report(cause).get();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  Future<> meet(control::Meet meet) {
    return control ? control->membership.meet(meet) : Future<>();
  }

  // First, as the control thread reads them.
  std::atomic<bool> heeding = false;
  std::atomic<int> stop_request = 0;
  std::atomic<int> exit_status = 0;
  std::optional<Rendezvous> rendezvous;
  std::optional<Control> control;
  LoneDirectory lone_directory;
  control::Welcome job;
  std::optional<Work> work;
  std::optional<Saboteur> saboteur;
  bool left = false;
  std::mutex snapshots_mutex;
  std::shared_ptr<Snapshots> snapshots;
};

Node::Node(DeviceChoice device, const std::optional<std::string>& gpu_obstacle, Versions libraries)
    : parts_(std::make_unique<Parts>()) {
  const bool uses_gpu = device == DeviceChoice::cuda ||
                        (device == DeviceChoice::automatic && !gpu_obstacle && !why_no_gpu());
  // An agent sets torchrun's variables too, so its ticket comes first. But ranks that the program
  // has spawned are a job of their own, and the ticket is their parent's.
  const std::optional<Ticket> ticket =
      std::getenv(process_group_variable) != nullptr ? std::nullopt : inherited_ticket();
  const std::optional<Guest> guest = ticket ? std::nullopt : find_guest();
  if (ticket) {
    parts_->join(*ticket, own_profile(std::move(libraries), uses_gpu));
  } else if (guest && guest->size > 1) {
    parts_->join_as_guest(*guest, own_profile(std::move(libraries), uses_gpu));
  }
  try {
    if (gpu_obstacle && uses_gpu) throw UsageError("the device is cuda, but " + *gpu_obstacle);
    parts_->work.emplace(
        uses_gpu ? open_cuda_device(gpu_for(parts_->job, guest)) : make_host_device(), parts_->job,
        parts_->directory());
  } catch (const std::exception& error) {
    if (!parts_->report(std::current_exception())) throw;
    if (dynamic_cast<const UsageError*>(&error)) throw ReportedError<UsageError>(error.what());
    throw ReportedError<Error>(error.what());
  }
  parts_->connect_failures();
  // NCCL's calls must all come from one thread.
  parts_->work->loop.admit_stand_ins(!uses_gpu);
  parts_->work->loop.start("stretto-loop");
  if (auto& control = parts_->control) {
    control->membership.observe([&recorder = collectives().recorder()] { return recorder.read(); });
    parts_->saboteur.emplace(control->system, control->membership.aborted(),
                             [this] { parts_->cut_link(); });
  }
}

Node::~Node() {
  // The coordinator would take a failure that has not reached it yet for dropping out.
  if (const std::exception_ptr cause = system().ended().error()) parts_->report(cause);
}

const Placement& Node::placement() const { return parts_->job.placement; }
Duration Node::stall_timeout() const { return parts_->job.stall_timeout; }
const std::string& Node::interface() const { return parts_->job.interface; }
System& Node::system() { return parts_->work->system; }
Device& Node::device() { return *parts_->work->device; }
Timeline& Node::timeline() { return parts_->work->timeline; }
Scope& Node::scope() { return parts_->work->users; }
Collectives& Node::collectives() { return *parts_->work->collectives; }
Fabric& Node::fabric() { return *parts_->work->fabric; }

FaultEffects Node::reach(FaultPoint point, std::int64_t step) {
  return parts_->saboteur ? parts_->saboteur->reach(point, step) : FaultEffects{};
}

void Node::paced(const Pace& pace) {
  if (parts_->control) parts_->control->membership.paced(pace);
}

bool Node::fail(const std::exception_ptr& cause) {
  // If the System failed first, `cause` is likely to be its consequence.
  if (const std::exception_ptr first = system().ended().error()) parts_->report(first);
  const bool reported = parts_->report(cause);
  system().fail(cause);
  return reported;
}

void Node::leave() {
  if (parts_->left) return;
  const Future<> ended = system().ended();
  unless_failed(ended, scope().submit([this] { return collectives().close(); })).get();
  unless_failed(ended, parts_->meet({})).get();
  shut_down(system(), stall_timeout()).get();
  // A rank's last messages can leave only while its peers still drive their transports.
  parts_->meet({.last = true}).get();
  parts_->left = true;
  if (parts_->rendezvous) parts_->rendezvous->take_leave(parts_->control->system);
}

int Node::restarts() const { return parts_->job.restarts; }
bool Node::may_restart() const { return parts_->job.may_restart; }
int Node::stop_request() const { return parts_->stop_request; }
std::int64_t Node::snapshot_every() const { return parts_->job.snapshot_every.value_or(0); }
int Node::exit_status() const { return parts_->exit_status; }

void Node::secured(std::int64_t step) {
  if (parts_->control) parts_->control->membership.secured(step);
}

std::shared_ptr<Snapshots> Node::snapshots(const std::vector<Rank>& members) {
  if (!parts_->job.snapshot_every) return nullptr;
  // A wrapper may hide the agent's memory, which only a job that restarts cannot do without.
  if (!may_restart() && std::getenv(shelves_variable) == nullptr) return nullptr;
  const std::scoped_lock lock(parts_->snapshots_mutex);
  // It is made anew, since other members may have had other sets in between.
  if (parts_->snapshots.use_count() > 1) {
    throw UsageError("a rank keeps snapshots with one set of ranks at a time");
  }
  return parts_->snapshots =
             make_snapshots(collectives(), inherited_shelves(), placement(), members, restarts());
}

AgreedStep Node::offer(const OfferSteps& offer) {
  return parts_->control.value().membership.ask_common_step(offer);
}

DueSaves Node::reach(const ReachStep& reach) {
  return parts_->control.value().membership.ask_common_step(reach);
}

// The signal comes by way of the coordinator, not the agent, so that it reaches this process alone:
// a wrapper around it, or a child of it, would die of it.
void Node::heed_signals() {
  if (!parts_->control || parts_->heeding.exchange(true)) return;
  parts_->control->membership.heed().then([&parts = *parts_](int signal) {
    parts.stop_request = signal;
    if (parts.exit_status != 0) return;
    kill(getpid(), signal == SIGHUP || signal == SIGPIPE ? SIGTERM : signal);
  });
}

void Node::stopped(int status, const std::string& report) {
  parts_->exit_status = status;
  if (parts_->control) {
    parts_->control->membership.stopped(status, report).get();
  } else {
    write_all(STDERR_FILENO, "stretto: " + report + "\n");
  }
}

}  // namespace stretto::detail
