// Names an actor that keeps its rank's loop from all other work. It runs on the control thread,
// since nothing on a blocked loop can speak for it.
#pragma once

#include <functional>
#include <string>

#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

/// How long an actor may block its loop before it is named in a warning.
Duration blocking_to_warn_of(Duration stall_timeout);

class LoopWatcher : public Actor {
 public:
  /// `fail` is called shortly before the stall timeout, so that its cause leads the job's report.
  LoopWatcher(const Loop& loop, Duration stall_timeout,
              std::function<void(std::exception_ptr)> fail)
      : loop_(loop), stall_timeout_(stall_timeout), fail_(std::move(fail)) {}

 private:
  void on_start() override { supervise(watch()); }
  Future<> watch();

  const Loop& loop_;
  Duration stall_timeout_;
  std::function<void(std::exception_ptr)> fail_;
};

}  // namespace stretto::detail::inline actors
