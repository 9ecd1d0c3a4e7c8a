// How long a rank's own work takes: the time of its steps, less what it spent waiting for others.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline actors {

constexpr const char* straggler_detector_name = "straggler detector";

/// Ranks that do the same work for a microbatch: those of one stage of one engine.
struct PeerGroup {
  std::uint64_t id = 0;
  int size = 1;
};

/// A summary of the `steps` steps that end with `last_step`.
struct WorkTime {
  static constexpr std::int64_t steps = 20;

  PeerGroup peer_group;
  std::int64_t last_step = 0;
  Duration quickest{};
  Duration median{};
  std::int64_t microbatches = 0;
};

class WorkTimer {
 public:
  explicit WorkTimer(PeerGroup peer_group) : peer_group_(peer_group) {}

  /// Returns a summary whenever a whole window of steps is complete. Windows end at the same steps
  /// on every rank, so that they can be compared.
  std::optional<WorkTime> add(std::int64_t step, Duration work, std::int64_t microbatches) {
    work_.push_back(work);
    microbatches_ += microbatches;
    if (step % WorkTime::steps != 0 && std::ssize(work_) < WorkTime::steps) return std::nullopt;
    std::ranges::sort(work_);
    const WorkTime work_time{peer_group_, step, work_.front(), work_[work_.size() / 2],
                             microbatches_};
    const bool is_whole = std::ssize(work_) == WorkTime::steps;
    work_.clear();
    microbatches_ = 0;
    return is_whole ? std::optional(work_time) : std::nullopt;
  }

 private:
  PeerGroup peer_group_;
  std::vector<Duration> work_;
  std::int64_t microbatches_ = 0;
};

}  // namespace stretto::detail::inline actors
