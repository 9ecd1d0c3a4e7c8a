// Tells a run that has diverged from one that has had a bad step. It needs no LibTorch.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "apps/settings/record.hpp"

namespace stretto::detail::inline apps {

/// A step is unsound if its loss is beyond the limit, or its gradient is not finite for another
/// reason than fp16's loss scale. The weights that it began with are then in doubt too.
struct Divergence {
  void stepped(const StepMetrics& metrics, bool scales_loss, std::int64_t vocabulary);

  bool is_sound() const { return unsound_in_a_row == 0; }
  /// Why the run must stop after this step, if it must.
  std::optional<std::string> midway(std::int64_t step) const;
  /// Why a run that ends here has failed, if it has. `loss` is that of its final weights.
  std::optional<std::string> at_end(std::int64_t step, double loss) const;
  /// The last step whose weights are not in doubt. Call it once midway() or at_end() has given a
  /// reason.
  std::int64_t last_good(std::int64_t step) const;

  // These are saved with the run.

  std::int64_t skipped_in_a_row = 0;
  std::int64_t unsound_in_a_row = 0;
  /// Ten times the first loss, or that of a uniform guess if that is more. 0 until a loss has been
  /// finite.
  double loss_limit = 0;
};

}  // namespace stretto::detail::inline apps
