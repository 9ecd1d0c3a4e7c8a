#include "stretto/actors/rank/rank_runtime.hpp"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>

#include <unistd.h>

#include "stretto/actors/diagnosis/stall_diagnoser.hpp"
#include "stretto/actors/external/rendezvous.hpp"
#include "stretto/actors/faults/cuttable_link.hpp"
#include "stretto/actors/faults/executor.hpp"
#include "stretto/actors/rank/membership.hpp"
#include "stretto/actors/snapshots/shared_regions.hpp"
#include "stretto/actors/snapshots/snapshot_store.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/launch/rendezvous/credentials.hpp"
#include "stretto/runtime/loop/embedder.hpp"
#include "stretto/transports/open.hpp"
#include "stretto/transports/ucx/ucx_fabric.hpp"

namespace stretto::detail::inline actors {
namespace {

/// How long a rank of the back end stays once it has left, so that its last messages arrive.
constexpr Duration linger = std::chrono::seconds(1);
/// A diagnosis takes longest when a rank does not answer.
constexpr Duration explanation_timeout = StallDiagnoser::patience + std::chrono::seconds(2);

// The control thread, and all that lives on it.
struct ControlThread {
  ControlThread(const Credentials& credentials, std::function<void()> exit,
                std::optional<ExternalRankDuties> external_rank)
      : link(loop, make_spoke(loop, credentials.star, credentials.node),
             credentials.star.link_timeout),
        system(loop, &link, credentials.node, credentials.star.nodes),
        membership(system, credentials.beat_interval, std::move(exit), std::move(external_rank)) {
    loop.start("stretto-control");
  }
  ~ControlThread() { loop.stop(); }

  AsioLoop loop;
  CuttableLink link;
  System system;
  Membership membership;
};

class SingleRankDirectory final : public Directory {
 public:
  void publish(std::string address) override { address_.fulfil(std::move(address)); }
  Future<std::string> lookup(Rank /*rank*/) override { return address_.future(); }

 private:
  Promise<std::string> address_;
};

GpuRequest gpu_for(const control::JoinReply& job,
                   const std::optional<ExternalRank>& external_rank) {
  const bool has_own = external_rank && external_rank->has_own_gpu;
  return {.index = has_own ? 0 : job.position.local_rank,
          .rank = job.position.rank,
          .interface = job.single_host ? "lo" : job.interface,
          .is_bound_by_slurm = has_own && external_rank->launcher == "srun"};
}

// The loop thread, and all that lives on it.
struct LoopThread {
  LoopThread(std::unique_ptr<Device> opened, const control::JoinReply& job, Directory& directory)
      : device(std::move(opened)),
        fabric(make_ucx_fabric(
            loop, directory,
            {job.position.rank, job.position.size, job.single_host, job.interface})),
        system(loop, fabric.get(), job.position.rank, job.position.size),
        collectives(make_collectives({loop, system, *fabric, *device, timeline, job.position.rank,
                                      job.position.size, job.stall_timeout})) {}
  ~LoopThread() { loop.stop(); }

  AsioLoop loop;
  Timeline timeline;
  std::unique_ptr<Device> device;
  std::unique_ptr<Device> added_gpu;
  std::atomic<Device*> newest_device = device.get();
  std::unique_ptr<Fabric> fabric;
  System system;
  std::unique_ptr<Collectives> collectives;
  /// A scope cannot cancel itself, so `users` is cancelled from within this one.
  Scope own{loop};
  Scope users{loop};
};

template <class E>
struct ReportedError : E, Reported {
  using E::E;
};

}  // namespace

struct RankRuntime::Parts {
  ~Parts() {
    // Each thread calls into the other's objects, so both stop before any is destroyed.
    if (work) work->loop.stop();
    if (control) control->loop.stop();
  }

  void join(const Credentials& credentials, Profile profile,
            std::optional<ExternalRankDuties> external_rank = {}) {
    profile.hub_address = credentials.star.hub.address;
    try {
      const auto exit = [ends = !is_backend] {
        if (ends) std::_Exit(1);
      };
      job = control.emplace(credentials, exit, std::move(external_rank))
                .membership.join(std::move(profile))
                .get();
    } catch (const PeerError& error) {
      throw ReportedError<PeerError>(error.what());
    }
  }

  void join_as_external_rank(const ExternalRank& external_rank, Profile profile,
                             KeyValueStore* store = nullptr) {
    const auto report = [prints = !is_backend](const std::string& cause) {
      if (prints) write_all(STDERR_FILENO, "stretto: " + cause + "\n");
    };
    join(rendezvous.emplace(external_rank, store).credentials(), std::move(profile),
         ExternalRankDuties{external_rank.heartbeat_timeout, report});
    job = rendezvous->complete_join(job);
  }

  Directory& directory() {
    if (control) return control->membership;
    return single_rank_directory;
  }

  // A failure of this rank's actors is reported to the coordinator, and a failure of the job fails
  // this rank's actors.
  void connect_failures() {
    const Future<> ended = work->system.ended();
    ended.on_ready(work->own.bind([this, ended] {
      if (!ended.error()) return;
      if (control && !left) control->membership.report(ended.error());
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
    if (!control || left) return false;
    try {
      control->membership.report(cause).get();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  Future<> barrier(control::JobBarrier barrier) {
    return control ? control->membership.barrier(barrier) : Future<>();
  }

  // The others may go on for hours, in groups without this rank. If they lose rank 0, they lose
  // the heartbeats too, and only their timeouts are left.
  void leave_without_the_others() {
    // Leaving may have opened a connection. A peer that finds it half open, and this rank gone,
    // gets an error from UCX.
    work->users.submit([this] { return work->fabric->flush(); }).wait_for(linger);
    const Promise<> all_have_left;
    barrier({.last = true}).then([all_have_left] { all_have_left.fulfil(); });
    const Future<> over = unless_failed(work->system.ended(), all_have_left.future());
    if (!over.wait_for(linger) && job.position.rank == 0) {
      control.value().membership.retire_coordinator().wait_for(linger);
    }
    work->system.fail(std::make_exception_ptr(Error("its process group has been destroyed")));
  }

  bool is_backend = false;
  // These are declared first, so that they outlive the control thread, which reads them.
  std::atomic<bool> stops_gracefully = false;
  std::atomic<int> stop_request = 0;
  std::atomic<int> exit_status = 0;
  std::optional<Rendezvous> rendezvous;
  std::optional<ControlThread> control;
  SingleRankDirectory single_rank_directory;
  control::JoinReply job;
  std::optional<LoopThread> work;
  std::optional<FaultExecutor> fault_executor;
  /// From then on, a failure of this rank is not one of the job.
  std::atomic<bool> left = false;
  std::mutex snapshots_mutex;
  std::shared_ptr<Snapshots> snapshots;
};

RankRuntime::RankRuntime(DeviceChoice device, const std::optional<std::string>& gpu_obstacle,
                         Versions libraries)
    : parts_(std::make_unique<Parts>()) {
  const bool uses_gpu = device == DeviceChoice::cuda ||
                        (device == DeviceChoice::automatic && !gpu_obstacle && !why_no_gpu());
  // An agent sets torchrun's variables too, so its credentials are looked for first. But ranks that
  // the program itself has spawned are a job of their own, and must ignore the credentials that
  // they inherit.
  const std::optional<Credentials> credentials =
      std::getenv(process_group_variable) != nullptr ? std::nullopt : inherited_credentials();
  const std::optional<ExternalRank> external_rank =
      credentials ? std::nullopt : find_external_rank();
  if (credentials) {
    parts_->join(*credentials, own_profile(std::move(libraries), uses_gpu));
  } else if (external_rank && external_rank->size > 1) {
    parts_->join_as_external_rank(*external_rank, own_profile(std::move(libraries), uses_gpu));
  }
  start([&] {
    if (gpu_obstacle && uses_gpu) throw UsageError("the device is cuda, but " + *gpu_obstacle);
    return uses_gpu ? open_cuda_device(gpu_for(parts_->job, external_rank)) : make_host_device();
  });
}

RankRuntime::RankRuntime(const ExternalRank& backend_rank, KeyValueStore& store, Versions libraries)
    : parts_(std::make_unique<Parts>()) {
  parts_->is_backend = true;
  if (backend_rank.size > 1) {
    parts_->join_as_external_rank(backend_rank, own_profile(std::move(libraries), false), &store);
  }
  start(&make_host_device);
}

void RankRuntime::start(const std::function<std::unique_ptr<Device>()>& open_device) {
  try {
    parts_->work.emplace(open_device(), parts_->job, parts_->directory());
  } catch (const std::exception& error) {
    if (!parts_->report(std::current_exception())) throw;
    if (dynamic_cast<const UsageError*>(&error)) throw ReportedError<UsageError>(error.what());
    throw ReportedError<Error>(error.what());
  }
  parts_->connect_failures();
  // NCCL's calls must all come from one thread.
  parts_->work->loop.allow_inline_progress(device().memory() == MemoryKind::host);
  parts_->work->loop.start("stretto-loop");
  if (auto& control = parts_->control) {
    control->membership.observe([&recorder = collectives().recorder()] { return recorder.read(); });
    parts_->fault_executor.emplace(control->system, control->membership.aborted(),
                                   [this] { parts_->cut_link(); });
  }
}

RankRuntime::~RankRuntime() {
  const Uninterrupted uninterrupted;
  // Report a failure now, or the coordinator would think that this rank had just dropped out.
  if (const std::exception_ptr cause = system().ended().error()) parts_->report(cause);
}

const RankPosition& RankRuntime::position() const { return parts_->job.position; }
Duration RankRuntime::stall_timeout() const { return parts_->job.stall_timeout; }
const std::string& RankRuntime::interface() const { return parts_->job.interface; }
System& RankRuntime::system() { return parts_->work->system; }
Device& RankRuntime::device() { return *parts_->work->newest_device; }
Timeline& RankRuntime::timeline() { return parts_->work->timeline; }
Scope& RankRuntime::scope() { return parts_->work->users; }
Collectives& RankRuntime::collectives() { return *parts_->work->collectives; }
Fabric& RankRuntime::fabric() { return *parts_->work->fabric; }

void RankRuntime::add_gpu(int index) {
  LoopThread& work = *parts_->work;
  GpuRequest request = gpu_for(parts_->job, std::nullopt);
  request.index = index;
  work.added_gpu = open_cuda_device(request);
  work.loop.allow_inline_progress(false);
  scope().submit([&work] { work.collectives->add_gpu(*work.added_gpu); }).get();
  work.newest_device = work.added_gpu.get();
}

FaultEffects RankRuntime::reach(FaultPoint point, std::int64_t step) {
  return parts_->fault_executor ? parts_->fault_executor->reach(point, step) : FaultEffects{};
}

void RankRuntime::report_work_time(const WorkTime& work_time) {
  if (parts_->control) parts_->control->membership.report_work_time(work_time);
}

bool RankRuntime::fail(const std::exception_ptr& cause) {
  // If the System failed first, `cause` is likely to be its consequence.
  if (const std::exception_ptr first = system().ended().error()) parts_->report(first);
  const bool reported = parts_->report(cause);
  system().fail(cause);
  return reported;
}

std::string RankRuntime::fail_and_explain(const std::exception_ptr& cause) {
  system().fail(cause);
  const Future<> ended = system().ended();
  ended.wait_for(explanation_timeout);
  std::exception_ptr first = ended.error() ? ended.error() : cause;
  if (auto& control = parts_->control; control && !parts_->left) {
    control->membership.report(first).wait_for(explanation_timeout);
    if (const std::exception_ptr verdict = control->membership.aborted().error()) first = verdict;
  }
  return message_of(first);
}

void RankRuntime::leave() {
  if (parts_->left) return;
  const Future<> ended = system().ended();
  unless_failed(ended, scope().submit([this] { return collectives().close(); })).get();
  if (parts_->is_backend) {
    parts_->left = true;
    return parts_->leave_without_the_others();
  }
  unless_failed(ended, parts_->barrier({})).get();
  shut_down(system(), stall_timeout()).get();
  // A rank's last messages can leave only while its peers still drive their transports.
  parts_->barrier({.last = true}).get();
  parts_->left = true;
  if (parts_->rendezvous) parts_->rendezvous->disconnect(parts_->control->system);
}

int RankRuntime::restarts() const { return parts_->job.restarts; }
bool RankRuntime::may_restart() const { return parts_->job.may_restart; }
int RankRuntime::stop_request() const { return parts_->stop_request; }
std::int64_t RankRuntime::snapshot_every() const { return parts_->job.snapshot_every.value_or(0); }
int RankRuntime::exit_status() const { return parts_->exit_status; }

void RankRuntime::committed(std::int64_t step) {
  if (parts_->control) parts_->control->membership.committed(step);
}

std::shared_ptr<Snapshots> RankRuntime::snapshots(const std::vector<Rank>& members) {
  if (!parts_->job.snapshot_every) return nullptr;
  // A wrapper script may have dropped the variable that locates the agent's memory. That is an
  // error only in a job that can restart.
  if (!may_restart() && std::getenv(regions_variable) == nullptr) return nullptr;
  const std::scoped_lock lock(parts_->snapshots_mutex);
  // The store is made anew each time, since its other members may have kept snapshots with other
  // ranks in the meantime.
  if (parts_->snapshots.use_count() > 1) {
    throw UsageError("a rank keeps snapshots with one set of ranks at a time");
  }
  return parts_->snapshots =
             make_snapshots(collectives(), inherited_regions(), position(), members, restarts());
}

AgreedStep RankRuntime::offer(const OfferSteps& offer) {
  return parts_->control.value().membership.ask_common_step(offer);
}

DueSaves RankRuntime::reach(const ReachStep& reach) {
  return parts_->control.value().membership.ask_common_step(reach);
}

// The signal comes by way of the coordinator, not the agent, so that it reaches this process alone:
// a wrapper around it, or a child of it, would die of it.
void RankRuntime::handle_stop_signals() {
  if (!parts_->control || parts_->stops_gracefully.exchange(true)) return;
  parts_->control->membership.await_stop_signal().then([&parts = *parts_](int signal) {
    parts.stop_request = signal;
    if (parts.exit_status != 0) return;
    kill(getpid(), signal == SIGHUP || signal == SIGPIPE ? SIGTERM : signal);
  });
}

void RankRuntime::stopped(int status, const std::string& report) {
  parts_->exit_status = status;
  if (parts_->control) {
    parts_->control->membership.stopped(status, report).get();
  } else {
    write_all(STDERR_FILENO, "stretto: " + report + "\n");
  }
}

}  // namespace stretto::detail::inline actors
