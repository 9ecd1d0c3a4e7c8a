// The faults that `--fault` injects, and the points of a rank's program at which they fire.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline launch {

enum class FaultPoint { step, checkpoint, snapshot };

/// The effects of a fault that the code at the fault point must bring about itself.
struct FaultEffects {
  bool nan_gradient = false;
  bool disk_full = false;
};

enum class FaultKind { kill, freeze, exception, slow, nan, lose_host, cut_link, fill_disk };

struct Fault {
  /// As the user wrote it.
  std::string spec;
  FaultKind kind = FaultKind::kill;
  /// Without a rank, the fault is for the first rank of `host` to reach the point.
  std::optional<Rank> rank;
  std::string host;
  FaultPoint point = FaultPoint::step;
  std::int64_t step = 1;
  /// For `slow`: how long each delay is, and how many steps in a row have one.
  Duration delay = std::chrono::seconds(1);
  std::int64_t steps = 1;

  /// A save need not fall on the given step, so a fault inside a save fires in the first save at or
  /// after that step.
  bool is_due(FaultPoint reached, std::int64_t at) const {
    return reached == point && at >= step && (point != FaultPoint::step || at - step < steps);
  }
};

constexpr std::size_t max_faults = 4096;

}  // namespace stretto::detail::inline launch
