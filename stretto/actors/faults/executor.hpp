// Carries out the injected faults (--fault) of one rank, in a real process or a simulated one. It
// is an actor on the control thread, and whoever reaches a fault's point waits for its answer.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "stretto/actors/faults/messages.hpp"
#include "stretto/runtime/system.hpp"

namespace stretto::detail::inline actors {

/// What a fault can do to its rank. Each is called on the control thread.
struct FaultLevers {
  /// Sends the process SIGKILL or SIGSTOP.
  std::function<void(int signal)> raise;
  /// Silences the process.
  std::function<void()> cut;
  std::function<void(const LinkFault& fault)> impair;
  /// Fails when the job does.
  Future<> aborted;
};

class FaultExecutor {
 public:
  /// `armed` are this rank's faults that have not fired.
  FaultExecutor(System& control, control::Arm::Reply armed, FaultLevers levers);

  /// Any thread. Ready once the faults that are due there have run their course. It fails for a
  /// `throw`.
  Future<FaultEffects> reach(FaultPoint point, std::int64_t step, const std::string& actor = {});
  /// For the rank's System. Empty if no fault is aimed at an actor.
  Interceptor interceptor();

 private:
  class Worker;

  const control::Arm::Reply armed_;
  ActorRef<Worker> worker_;
};

}  // namespace stretto::detail::inline actors
