#include "stretto/actors/rank/rank_runtime.hpp"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>

#include <fmt/ranges.h>
#include <unistd.h>

#include "stretto/actors/diagnosis/loop_watcher.hpp"
#include "stretto/actors/diagnosis/outages.hpp"
#include "stretto/actors/diagnosis/stall_diagnoser.hpp"
#include "stretto/actors/external/rendezvous.hpp"
#include "stretto/actors/faults/cuttable_link.hpp"
#include "stretto/actors/faults/executor.hpp"
#include "stretto/actors/heartbeat.hpp"
#include "stretto/actors/rank/membership.hpp"
#include "stretto/actors/rank/rank_process.hpp"
#include "stretto/actors/snapshots/shared_regions.hpp"
#include "stretto/actors/snapshots/snapshot_store.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/launch/rendezvous/credentials.hpp"
#include "stretto/runtime/loop/embedder.hpp"
#include "stretto/transports/links/watched_links.hpp"
#include "stretto/transports/open.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline actors {
namespace {

/// How long a rank of the back end stays once it has left, so that its last messages arrive.
constexpr Duration linger = std::chrono::seconds(1);
/// A diagnosis takes longest when a rank does not answer.
constexpr Duration explanation_timeout = StallDiagnoser::patience + std::chrono::seconds(2);

// All that lives on the control thread.
struct ControlThread {
  ControlThread(RankProcess& process, const Credentials& credentials, std::function<void()> exit,
                std::optional<ExternalRankDuties> external_rank)
      : link(process.control_loop(), process.connect(credentials), credentials.star.link_timeout),
        system(process.control_loop(), &link, credentials.node, credentials.star.nodes),
        membership(system, credentials.beat_interval, std::move(exit), std::move(external_rank)) {
    process.start_control_loop();
  }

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

// All that lives on the loop thread.
struct LoopThread {
  LoopThread(RankProcess& process, std::unique_ptr<Device> opened, const control::JoinReply& job,
             Directory& directory)
      : loop(process.loop()),
        device(std::move(opened)),
        fabric(with_layers(process.open_fabric(job, directory), job)),
        system(loop, fabric.get(), job.position.rank, job.position.size),
        collectives(make_collectives({loop,
                                      system,
                                      *fabric,
                                      *device,
                                      timeline,
                                      job.position.rank,
                                      job.position.size,
                                      job.stall_timeout,
                                      {job.independent.begin(), job.independent.end()}})) {}

  /// A job pays only for the layers that it needs.
  std::unique_ptr<Fabric> with_layers(std::unique_ptr<Fabric> top, const control::JoinReply& job) {
    bare_fabric = top.get();
    if (!job.independent.empty()) {
      auto own = std::make_unique<ReplaceablePeers>(std::move(top), job.position.size,
                                                    job.independent, job.processes);
      peers = own.get();
      top = std::move(own);
    }
    if (job.has_faults) {
      auto own = std::make_unique<FaultyLinks>(loop, std::move(top));
      links = own.get();
      top = std::move(own);
    }
    if (job.heartbeat_timeout && (job.has_faults || !job.single_host)) {
      auto own = std::make_unique<WatchedLinks>(loop, std::move(top));
      watched_links = own.get();
      top = std::move(own);
    }
    return top;
  }

  Loop& loop;
  Fabric* bare_fabric = nullptr;
  ReplaceablePeers* peers = nullptr;
  FaultyLinks* links = nullptr;
  WatchedLinks* watched_links = nullptr;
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
  explicit Parts(std::unique_ptr<RankProcess> process) : process(std::move(process)) {}
  // Each thread calls into the other's objects, so both stop before any is destroyed.
  ~Parts() { process->stop_loops(); }

  void join(const Credentials& credentials, Profile profile,
            std::optional<ExternalRankDuties> external_rank = {}) {
    profile.hub_address = credentials.star.hub.address;
    try {
      const auto exit = [this] {
        if (!is_backend) process->exit();
      };
      job = control.emplace(*process, credentials, exit, std::move(external_rank))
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
    // Its ranks leave one by one, and a heartbeat to one that has gone would look like a failure.
    if (is_backend) job.heartbeat_timeout.reset();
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

  void arm_faults() {
    const auto injector = control->system.find<Messages<control::Arm>>(control::coordinator_node,
                                                                       control::injector_name);
    const auto armed = injector.request(control::Arm{}, control::while_job_lasts);
    const Future<> aborted = control->membership.aborted();
    unless_failed(aborted, armed.done()).get();
    const auto cut = [this, aborted] {
      control->link.cut();
      process->hold_loop(aborted);
    };
    const auto impair = [this](const LinkFault& fault) {
      work->own.post([this, fault] { work->links->impair(fault); });
    };
    fault_executor.emplace(
        control->system, armed.get(),
        FaultLevers{[this](int signal) { process->raise(signal); }, cut, impair, aborted});
    SystemAccess::intercept(work->system, fault_executor->interceptor());
  }

  /// Lets the control thread see the loop's state, and tell it of the job's.
  void connect_threads() {
    Membership& membership = control->membership;
    membership.observe([&recorder = work->collectives->recorder()] { return recorder.read(); });
    control->system.spawn<LoopWatcher>(
        "loop watcher", std::cref(work->loop), job.stall_timeout,
        [&membership](const std::exception_ptr& cause) { membership.report(cause); });
    if (job.heartbeat_timeout) watch_for_outages(*job.heartbeat_timeout);
    if (!work->peers) return;
    membership.follow_successions([this](const Succession& succession) {
      work->own.post([this, succession] { work->peers->hear(succession); });
    });
  }

  void watch_for_outages(Duration timeout) {
    System& system = control->system;
    if (auto probe = gpu_probe(*work->device)) {
      system.spawn<GpuWatcher>("GPU watcher", std::move(probe), timeout,
                               [this](const auto& cause) { control->membership.report(cause); });
    }
    WatchedLinks* const links = work->watched_links;
    if (!links) return;
    system.spawn<LinkWitness>(LinkWitness::name, [this, links](LinkWitness::Testify asked) {
      return work->own.submit([=] { return links->has_been_sending(asked.peer, asked.silence); });
    });
    const auto detector =
        system.find<OutageDetector>(control::coordinator_node, outage_detector_name);
    work->own.post([=] {
      links->start(
          beat_interval(timeout), silence_to_report(timeout),
          [detector](Rank peer, Duration silence) { detector.send(Silence{peer, silence}); });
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

  std::unique_ptr<RankProcess> process;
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
    : parts_(std::make_unique<Parts>(this_process())) {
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
    : parts_(std::make_unique<Parts>(this_process())) {
  parts_->is_backend = true;
  if (backend_rank.size > 1) {
    parts_->join_as_external_rank(backend_rank, own_profile(std::move(libraries), false), &store);
  }
  start(&make_host_device);
}

RankRuntime::RankRuntime(std::unique_ptr<RankProcess> process, const Credentials& credentials)
    : parts_(std::make_unique<Parts>(std::move(process))) {
  parts_->join(credentials, {});
  start(&make_host_device);
}

void RankRuntime::start(const std::function<std::unique_ptr<Device>()>& open_device) {
  try {
    parts_->work.emplace(*parts_->process, open_device(), parts_->job, parts_->directory());
    if (parts_->job.has_faults) parts_->arm_faults();
  } catch (const std::exception& error) {
    if (!parts_->report(std::current_exception())) throw;
    if (dynamic_cast<const UsageError*>(&error)) throw ReportedError<UsageError>(error.what());
    throw ReportedError<Error>(error.what());
  }
  parts_->connect_failures();
  // NCCL's calls must all come from one thread.
  parts_->process->allow_inline_progress(device().memory() == MemoryKind::host);
  if (parts_->control) parts_->connect_threads();
  parts_->process->start_loop();
}

RankRuntime::~RankRuntime() {
  const Uninterrupted uninterrupted;
  // Report a failure now, or the coordinator would think that this rank had just dropped out.
  if (const std::exception_ptr cause = system().ended().error()) parts_->report(cause);
}

const RankPosition& RankRuntime::position() const { return parts_->job.position; }
Duration RankRuntime::stall_timeout() const { return parts_->job.stall_timeout; }
const std::string& RankRuntime::interface() const { return parts_->job.interface; }
const std::vector<Rank>& RankRuntime::independent() const { return parts_->job.independent; }
TimePoint RankRuntime::now() const { return parts_->process->loop().now(); }
void RankRuntime::forbid_inline_progress() { parts_->process->allow_inline_progress(false); }
System& RankRuntime::system() { return parts_->work->system; }
Device& RankRuntime::device() { return *parts_->work->newest_device; }
Timeline& RankRuntime::timeline() { return parts_->work->timeline; }
Scope& RankRuntime::scope() { return parts_->work->users; }
Collectives& RankRuntime::collectives() { return *parts_->work->collectives; }
Fabric& RankRuntime::fabric() { return *parts_->work->bare_fabric; }

void RankRuntime::expect_common_fate(const std::vector<Rank>& members) const {
  const auto found = std::ranges::find_first_of(members, independent());
  if (members.size() == 1 || found == members.end()) return;
  throw UsageError(
      fmt::format("rank {} is --independent, and so can share only actors' messages with others: "
                  "use a subset() "
                  "of the other ranks for collectives and engines",
                  *found));
}

void RankRuntime::add_gpu(int index) {
  LoopThread& work = *parts_->work;
  GpuRequest request = gpu_for(parts_->job, std::nullopt);
  request.index = index;
  work.added_gpu = open_cuda_device(request);
  forbid_inline_progress();
  scope().submit([&work] { work.collectives->add_gpu(*work.added_gpu); }).get();
  work.newest_device = work.added_gpu.get();
}

FaultEffects RankRuntime::reach(FaultPoint point, std::int64_t step) {
  return parts_->fault_executor ? reach_async(point, step).get() : FaultEffects{};
}

Future<FaultEffects> RankRuntime::reach_async(FaultPoint point, std::int64_t step) {
  return parts_->fault_executor ? parts_->fault_executor->reach(point, step)
                                : make_ready_future(FaultEffects{});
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
  if (WatchedLinks* const links = parts_->work->watched_links)
    parts_->work->own.post([links] { links->stop(); });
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
int RankRuntime::most_ranks() const { return parts_->job.most_ranks; }
std::int64_t RankRuntime::resized_after() const { return parts_->job.resized_after; }
int RankRuntime::exit_status() const { return parts_->exit_status; }

void RankRuntime::committed(std::int64_t step) {
  if (parts_->control) parts_->control->membership.committed(step);
}

void RankRuntime::stepped(std::int64_t step, bool is_restored, Duration saving) {
  if (parts_->job.has_goodput)
    parts_->control.value().membership.stepped({step, is_restored, saving});
}

void RankRuntime::settle() {
  if (most_ranks() > 0) parts_->control.value().membership.settle().get();
}

std::optional<Future<bool>> RankRuntime::await_resize(bool has_declined) {
  if (most_ranks() == 0) return std::nullopt;
  return parts_->control.value().membership.await_resize(has_declined);
}

void RankRuntime::resize_after(std::int64_t step) {
  parts_->control.value().membership.ready_to_resize(step).get();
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
