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
  std::int64_t last_calm() const { return static_cast<std::int64_t>(numbers.back()); }

  /// As a checkpoint has them: the moving mean of the loss and its least, the same of the
  /// gradient's norm, and last_calm(). NaN is not known yet.
  std::array<double, 5> numbers = initial();

 private:
  static std::array<double, 5> initial();
};

}  // namespace stretto::detail::inline training
