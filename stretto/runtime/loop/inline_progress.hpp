// Declared by a thread that is about to post work and wait for the result. While it lasts, that
// thread's posts wake nobody, and its waits first run the loop themselves. That saves two wake-ups,
// which are most of the time of a small call.
#pragma once

#include <functional>

#include "stretto/runtime/loop.hpp"

namespace stretto::detail::inline runtime {

class AsioLoop;

class InlineProgress {
 public:
  /// It does nothing unless the loop allows inline progress.
  explicit InlineProgress(Loop& loop);
  ~InlineProgress();
  InlineProgress(const InlineProgress&) = delete;
  InlineProgress& operator=(const InlineProgress&) = delete;

  /// Called after a post to `loop`. True if the calling thread will run that work itself or wake
  /// the loop later, so that the post need not wake it.
  static bool defers_wake(const AsioLoop& loop);
  /// Called by a thread that is about to block. Runs the loop until `is_done`, or until it is idle.
  static void run_until(const std::function<bool()>& is_done);

 private:
  AsioLoop* loop_;
  InlineProgress* outer_;
  bool has_posted_ = false;
};

}  // namespace stretto::detail::inline runtime
