// How long a rank's own work takes: the time of its steps, less what it spent waiting for others.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "stretto/runtime/types.hpp"

namespace stretto::detail {

constexpr const char* pace_watch_name = "pace watch";

/// Ranks that do the same work for a microbatch: those of one stage of one engine.
struct Cohort {
  std::uint64_t id = 0;
  int size = 1;
};

/// Over the `steps` steps that end with `last_step`.
struct Pace {
  static constexpr std::int64_t steps = 20;

  Cohort cohort;
  std::int64_t last_step = 0;
  Duration quickest{};
  Duration median{};
  std::int64_t microbatches = 0;
};

class PaceMeter {
 public:
  explicit PaceMeter(Cohort cohort) : cohort_(cohort) {}

  /// Gives a pace after the same steps on every rank.
  std::optional<Pace> add(std::int64_t step, Duration work, std::int64_t microbatches) {
    work_.push_back(work);
    microbatches_ += microbatches;
    if (step % Pace::steps != 0 && std::ssize(work_) < Pace::steps) return std::nullopt;
    std::ranges::sort(work_);
    const Pace pace{cohort_, step, work_.front(), work_[work_.size() / 2], microbatches_};
    const bool is_whole = std::ssize(work_) == Pace::steps;
    work_.clear();
    microbatches_ = 0;
    return is_whole ? std::optional(pace) : std::nullopt;
  }

 private:
  Cohort cohort_;
  std::vector<Duration> work_;
  std::int64_t microbatches_ = 0;
};

}  // namespace stretto::detail
