// Decides whether an idle loop keeps polling for a moment before it sleeps. Waking up takes many
// times as long as a message does, but polling takes the core from compute. So a loop polls only
// while messages have been coming back to back, and tries ever more rarely when that does not pay.
#pragma once

#include <algorithm>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline runtime {

class PollBudget {
 public:
  /// Longer than a peer takes to wake up and answer.
  static constexpr Duration length = std::chrono::microseconds(60);

  bool is_worthwhile() const { return is_worthwhile_; }

  /// Reports a sleep of the loop. A short one that a message ended would have been saved by
  /// polling.
  void slept(Duration duration, bool until_a_message) {
    if (!until_a_message || duration > 2 * length) return;
    if (chances_to_skip_ > 0) --chances_to_skip_;
    is_worthwhile_ = chances_to_skip_ == 0;
  }

  void note_hit() { penalty_ = 1; }

  void note_miss() {
    constexpr int greatest_penalty = 256;
    is_worthwhile_ = false;
    chances_to_skip_ = penalty_;
    penalty_ = std::min(2 * penalty_, greatest_penalty);
  }

 private:
  bool is_worthwhile_ = false;
  int chances_to_skip_ = 0;
  int penalty_ = 1;
};

}  // namespace stretto::detail::inline runtime
