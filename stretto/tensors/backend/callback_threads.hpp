// Runs the callbacks of torch.distributed's futures. They are the program's own code, which may
// take the GIL or wait for another future, so they cannot run on the loop, or queue behind each
// other. A thread is added whenever all are busy, so there are at most as many as pending calls.
#pragma once

#include <functional>
#include <memory>

#include "stretto/runtime/future.hpp"

namespace stretto::detail::inline tensors {

class CallbackThreads {
 public:
  CallbackThreads();

  /// `work` is run and destroyed on one of these threads. It must not throw.
  void run_after(const Future<>& future, std::function<void()> work) const;
  /// Each thread ends once it is idle. This waits a moment for that, and no longer, since a
  /// callback may be the caller, or may wait for an interpreter that is shutting down.
  void close() const;
  /// For the end of an interpreter, after which its callbacks can be neither run nor destroyed. It
  /// waits a moment for those that are due, and leaks all later ones.
  void stop() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace stretto::detail::inline tensors
