#include "stretto/actors/faults/executor.hpp"

#include <csignal>
#include <thread>

#include "stretto/actors/faults/relay.hpp"

namespace stretto::detail::inline actors {

FaultExecutor::FaultExecutor(System& control, Future<> aborted, std::function<void()> cut)
    : trigger_(control), aborted_(std::move(aborted)), cut_(std::move(cut)) {
  control.spawn<FaultRelay>(control::fault_relay_name, cut_);
}

FaultEffects FaultExecutor::reach(FaultPoint point, std::int64_t step) {
  std::call_once(has_faults_, [this] { faults_ = trigger_.armed().get(); });
  FaultEffects effects;
  for (const auto& [index, fault] : faults_) {
    if (fault.is_due(point, step) && trigger_.fire(index, step).get()) inject(fault, effects);
  }
  return effects;
}

void FaultExecutor::inject(const Fault& fault, FaultEffects& effects) {
  switch (fault.kind) {
    case FaultKind::kill:
      std::raise(SIGKILL);
      break;
    case FaultKind::freeze:
      std::raise(SIGSTOP);
      break;
    case FaultKind::exception:
      throw injected_error(fault);
    case FaultKind::slow:
      std::this_thread::sleep_for(fault.delay);
      break;
    case FaultKind::nan:
      effects.nan_gradient = true;
      break;
    case FaultKind::lose_host:
      aborted_.get();  // The agent's death ends this process, which must not get further meanwhile.
      break;
    case FaultKind::cut_link:
      cut_();
      break;
    case FaultKind::fill_disk:
      effects.disk_full = true;
  }
}

}  // namespace stretto::detail::inline actors
