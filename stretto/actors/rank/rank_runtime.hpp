// One rank of a job, below LibTorch: its loop thread, transport, actors, device and collectives,
// and its tie to the coordinator. A failure here reaches every rank, and one elsewhere fails the
// actors here with a PeerError that gives the first cause.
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

namespace stretto::detail::inline actors {

struct AgreedStep;
struct DueSaves;
struct OfferSteps;
struct ReachStep;

/// Marks an exception that the coordinator reports, so that whoever catches it should not. Node's
/// constructor throws such, since there is then no RankRuntime whose fail() could say so.
struct Reported {};

class RankRuntime {
 public:
  /// Joins the job that launched this process, or is a job of one rank if none did.
  /// `gpu_obstacle` is why the caller cannot use a GPU, even where there is one. `libraries` are
  /// the caller's, which must be the same on every rank.
  explicit RankRuntime(DeviceChoice device, const std::optional<std::string>& gpu_obstacle = {},
                       Versions libraries = {});
  /// Without leave(), the job counts this rank as failed.
  ~RankRuntime();
  RankRuntime(const RankRuntime&) = delete;
  RankRuntime& operator=(const RankRuntime&) = delete;

  const RankPosition& position() const;
  Duration stall_timeout() const;
  /// The one that leads to the other hosts. Empty if there are none, or it is unknown.
  const std::string& interface() const;

  System& system();
  Device& device();
  Timeline& timeline();
  /// For other threads to reach the loop. It is cancelled with the cause if the rank fails.
  Scope& scope();
  /// Loop thread only.
  Collectives& collectives();
  Fabric& fabric();

  /// Fires the faults that are due here: it may kill, freeze or delay the process, or throw. Any
  /// thread but the loop's. A fault inside a save is due in the first one at or after its step.
  FaultEffects reach(FaultPoint point, std::int64_t step);
  /// Any thread. The coordinator compares it with those of the peer group.
  void paced(const WorkTime& work_time);

  /// Fails this rank, and so the job. Returns once the coordinator knows. True if the coordinator
  /// prints the report, so that the caller should not.
  bool fail(const std::exception_ptr& cause);
  /// Waits for every rank to leave, serving their messages meanwhile, then stops the actors.
  /// Throws if the job fails first.
  void leave();

  /// How often the job's ranks have been started again.
  int restarts() const;
  bool may_restart() const;
  /// Any thread. The state up to this step is safe. A higher step than ever before is progress,
  /// after which the job may be restarted as often as at its start.
  void committed(std::int64_t step);
  /// Any thread. Null if they are off. A rank keeps snapshots with one set of members at a time.
  std::shared_ptr<Snapshots> snapshots(const std::vector<Rank>& members);
  /// These ask CommonStep, in a job of several ranks.
  AgreedStep offer(const OfferSteps& offer);
  DueSaves reach(const ReachStep& reach);
  /// Steps between snapshots. 0 leaves that to the caller.
  std::int64_t snapshot_every() const;

  /// This process now catches SIGINT, SIGTERM and SIGUSR1, and will save and leave by itself. It
  /// gets such a signal when any part of the job does, and the stall timeout to act on it. For a
  /// terminal or pipe of the launcher's that has closed, it gets SIGTERM.
  void handle_stop_signals();
  /// The signal with which the coordinator has asked for that, or 0.
  int stop_request() const;
  /// The job stops early and on purpose: it ends with this status and this line, and is not
  /// restarted. Call it on every rank, before leave().
  void stopped(int status, const std::string& report);
  /// What this process should exit with once it has left: 0, unless it has stopped.
  int exit_status() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto::detail::inline actors
