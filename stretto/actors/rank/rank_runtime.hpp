// One rank of a job, below LibTorch: its loop thread, transport, actors, device and collectives,
// and its connection to the coordinator. A failure here reaches every rank, and one elsewhere fails
// the actors here with a PeerError that gives the first cause.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stretto/actors/diagnosis/work_time.hpp"
#include "stretto/actors/snapshots.hpp"
#include "stretto/launch/faults.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/runtime/device.hpp"
#include "stretto/runtime/scope.hpp"
#include "stretto/runtime/support/timeline.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/runtime/transport.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail::inline launch {
struct Credentials;
struct ExternalRank;
class KeyValueStore;
}  // namespace stretto::detail::inline launch

namespace stretto::detail::inline actors {

struct AgreedStep;
struct DueSaves;
struct OfferSteps;
struct ReachStep;
class RankProcess;

/// Marks an exception that the coordinator reports, so that whoever catches it should not print it
/// again. RankRuntime's constructor throws these, since there is then no object whose fail() could
/// tell the caller so.
struct Reported {};

class RankRuntime {
 public:
  /// Joins the job that launched this process, or is a job of one rank if none did.
  /// `gpu_obstacle` is why the caller cannot use a GPU, even where there is one. `libraries` are
  /// the caller's, which must be the same on every rank.
  explicit RankRuntime(DeviceChoice device, const std::optional<std::string>& gpu_obstacle = {},
                       Versions libraries = {});
  /// Joins a job of the torch.distributed back end, whose ranks meet through the store. A process
  /// may be in several of these, beside its launcher's. The rank is on the CPU until add_gpu().
  RankRuntime(const ExternalRank& backend_rank, KeyValueStore& store, Versions libraries);
  /// Joins as a rank on the CPU of a process that is played, as in the simulator.
  RankRuntime(std::unique_ptr<RankProcess> process, const Credentials& credentials);
  /// Without leave(), the job counts this rank as failed.
  ~RankRuntime();
  RankRuntime(const RankRuntime&) = delete;
  RankRuntime& operator=(const RankRuntime&) = delete;

  const RankPosition& position() const;
  Duration stall_timeout() const;
  /// The network interface that leads to the other hosts. Empty on one host, or if it is unknown.
  const std::string& interface() const;

  /// The ranks that fail and are restarted alone.
  const std::vector<Rank>& independent() const;
  /// Throws UsageError unless these ranks fail together, as those of a collective must.
  void expect_common_fate(const std::vector<Rank>& members) const;
  /// Any thread. The loop's clock, which is virtual in the simulator.
  TimePoint now() const;

  System& system();
  /// From now on only the loop's own thread runs the loop.
  void forbid_inline_progress();
  Device& device();
  /// Makes that GPU the device of a rank that was on the CPU. Call it at most once.
  void add_gpu(int index);
  Timeline& timeline();
  /// For other threads to reach the loop. It is cancelled with the cause if the rank fails.
  Scope& scope();
  /// Loop thread only.
  Collectives& collectives();
  Fabric& fabric();

  /// Fires the faults that are due here: it may kill, freeze or delay the process, or throw. Any
  /// thread but the loop's.
  FaultEffects reach(FaultPoint point, std::int64_t step);
  /// The same, for any thread.
  Future<FaultEffects> reach_async(FaultPoint point, std::int64_t step);
  /// Sends this rank's work time to the straggler detector. Any thread may call it.
  void report_work_time(const WorkTime& work_time);

  /// Fails this rank, and so the job. Returns once the coordinator knows. True if the coordinator
  /// prints the report, so that the caller should not.
  bool fail(const std::exception_ptr& cause);
  /// Fails this rank too, and returns the job's first cause in the coordinator's words. If that has
  /// not answered in a few seconds, it returns the words of this rank's own first cause.
  std::string fail_and_explain(const std::exception_ptr& cause);
  /// Waits for every rank to leave, serving their messages meanwhile, then stops the actors. A rank
  /// of the back end waits only for a moment. Throws if the job fails first.
  void leave();

  /// How often the job's ranks have been started again.
  int restarts() const;
  bool may_restart() const;
  /// Tells the coordinator that the state up to this step is saved. A higher step than ever before
  /// counts as progress, which resets the limit on restarts. Any thread may call it.
  void committed(std::int64_t step);
  /// For the job's goodput, if it keeps any. `saving` is the time since the last call that saves
  /// took.
  void stepped(std::int64_t step, bool is_restored, Duration saving);
  /// Says that the state is safe on these hosts, and waits until the job can no longer go back to
  /// those before a resize. Rank 0 calls it before its first step.
  void settle();
  /// Ready once the ranks of an elastic job are to save for a resize: to disk if it gives true.
  /// Nothing in any other job. Rank 0 calls it, and again if they could not.
  std::optional<Future<bool>> await_resize(bool has_declined);
  /// 0 unless the job is elastic.
  int most_ranks() const;
  /// The step that the ranks before a resize have left on disk for these, or 0.
  std::int64_t resized_after() const;
  /// Says that all ranks have saved, and waits for the end of this process.
  void resize_after(std::int64_t step);
  /// Null if snapshots are off. A rank keeps snapshots with one set of members at a time. Any
  /// thread may call it.
  std::shared_ptr<Snapshots> snapshots(const std::vector<Rank>& members);
  /// These ask CommonStep, in a job of several ranks.
  AgreedStep offer(const OfferSteps& offer);
  DueSaves reach(const ReachStep& reach);
  /// Steps between snapshots. 0 leaves that to the caller.
  std::int64_t snapshot_every() const;

  /// Declares that this process catches SIGINT, SIGTERM and SIGUSR1, and will save and leave by
  /// itself. From now on it is sent such a signal whenever any part of the job gets one, and has
  /// the stall timeout to act on it. It is sent SIGTERM if the launcher's terminal or pipe closes.
  void handle_stop_signals();
  /// The signal with which the coordinator has asked this rank to save and stop, or 0.
  int stop_request() const;
  /// The job stops early and on purpose: it ends with this status and this line, and is not
  /// restarted. Call it on every rank, before leave().
  void stopped(int status, const std::string& report);
  /// What this process should exit with once it has left: 0, unless it has stopped.
  int exit_status() const;

 private:
  struct Parts;
  void start(const std::function<std::unique_ptr<Device>()>& open_device);

  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto::detail::inline actors
