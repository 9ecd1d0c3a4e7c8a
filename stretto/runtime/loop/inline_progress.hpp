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
  /// It does nothing unless the loop admits stand-ins.
  explicit InlineProgress(Loop& loop);
  ~InlineProgress();
  InlineProgress(const InlineProgress&) = delete;
  InlineProgress& operator=(const InlineProgress&) = delete;

  /// Whether the calling thread will see to it that what it has just posted to `loop` is run.
  static bool takes_charge(const AsioLoop& loop);
  /// For a thread that is about to block. Returns once `is_done`, or when the loop falls idle.
  static void serve_until(const std::function<bool()>& is_done);

 private:
  AsioLoop* loop_;
  InlineProgress* outer_;
  bool has_posted_ = false;
};

}  // namespace stretto::detail::inline runtime
