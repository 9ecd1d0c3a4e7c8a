// A rank's client of the fault injector. Any thread may call it.
#pragma once

#include "stretto/actors/faults/messages.hpp"
#include "stretto/runtime/system.hpp"

namespace stretto::detail::inline actors {

class Trigger {
 public:
  /// Asks for the rank's faults, and does not wait for them.
  explicit Trigger(System& control)
      : injector_(control.find<ToInjector>(control::coordinator_node, control::injector_name)),
        armed_(injector_.request(control::Arm{}, control::while_job_lasts)) {}

  Future<control::Arm::Reply> armed() const { return armed_; }
  /// See control::Fire.
  Future<bool> fire(std::uint32_t fault, std::int64_t step) const {
    return injector_.request(control::Fire{fault, step}, control::while_job_lasts);
  }

 private:
  using ToInjector = Messages<control::Arm, control::Fire>;

  ActorRef<ToInjector> injector_;
  Future<control::Arm::Reply> armed_;
};

/// What a `throw` fault throws.
inline Error injected_error(const Fault& fault) {
  return Error("injected by --fault " + fault.spec);
}

}  // namespace stretto::detail::inline actors
