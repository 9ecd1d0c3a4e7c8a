// Notices a loss or a gradient that has risen far above its best level, so that the checkpoint from
// before is never pruned. A false alarm costs only that one checkpoint's room.
#pragma once

#include <array>
#include <cstdint>

namespace stretto::detail::inline training {

class LossTrend {
 public:
  /// `loss` is NaN where the engine has not seen it.
  void stepped(std::int64_t step, double loss, double grad_norm, bool is_sound);
  /// The last step before the present rise, or the last of all if there is none.
  std::int64_t last_stable_step() const { return static_cast<std::int64_t>(numbers.back()); }

  /// The state, as a checkpoint stores it: the moving mean of the loss and its minimum, the same
  /// two for the gradient norm, and last_stable_step(). NaN means not known yet.
  std::array<double, 5> numbers = initial();

 private:
  static std::array<double, 5> initial();
};

}  // namespace stretto::detail::inline training
