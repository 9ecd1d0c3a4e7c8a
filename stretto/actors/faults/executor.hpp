// Carries out the injected faults (--fault) of a real rank's process.
#pragma once

#include <functional>
#include <mutex>

#include "stretto/actors/faults/trigger.hpp"

namespace stretto::detail::inline actors {

class FaultExecutor {
 public:
  /// `aborted` fails when the job does. `cut` silences this process, and any thread may call it.
  FaultExecutor(System& control, Future<> aborted, std::function<void()> cut);

  /// See RankRuntime::reach.
  FaultEffects reach(FaultPoint point, std::int64_t step);

 private:
  void inject(const Fault& fault, FaultEffects& effects);

  Trigger trigger_;
  Future<> aborted_;
  std::function<void()> cut_;
  std::once_flag has_faults_;
  control::Arm::Reply faults_;
};

}  // namespace stretto::detail::inline actors
