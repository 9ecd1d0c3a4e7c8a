// One rank of a job, below LibTorch: its loop thread, transport, actors, device and collectives,
// and its tie to the coordinator. A failure here reaches every rank, and one elsewhere fails the
// actors here with a PeerError that gives the first cause.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "stretto/actors/device_choice.hpp"
#include "stretto/actors/faults.hpp"
#include "stretto/actors/placement.hpp"
#include "stretto/runtime/device.hpp"
#include "stretto/runtime/scope.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/runtime/timeline.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail {

/// Marks an exception that the coordinator reports, so that whoever catches it should not. Node's
/// constructor throws such, since there is then no Node whose fail() could say so.
struct Reported {};

class Node {
 public:
  /// Joins the job that launched this process, or is a job of one rank if none did.
  /// `gpu_obstacle` is why the caller cannot use a GPU, even where there is one.
  explicit Node(DeviceChoice device, const std::optional<std::string>& gpu_obstacle = {});
  /// Without leave(), the job counts this rank as failed.
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  const Placement& placement() const;
  Duration stall_timeout() const;

  System& system();
  Device& device();
  Timeline& timeline();
  /// For other threads to reach the loop. It is cancelled with the cause if the rank fails.
  Scope& scope();
  /// Loop thread only.
  Collectives& collectives();

  /// Fires the faults that are due here: it may kill, freeze or delay the process, or throw. Any
  /// thread but the loop's. A fault inside a save is due in the first one at or after its step.
  FaultEffects reach(FaultPoint point, std::int64_t step);

  /// Fails this rank, and so the job. Returns once the coordinator knows. True if the coordinator
  /// prints the report, so that the caller should not.
  bool fail(const std::exception_ptr& cause);
  /// Waits for every rank to leave, serving their messages meanwhile, then stops the actors.
  /// Throws if the job fails first.
  void leave();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto::detail
