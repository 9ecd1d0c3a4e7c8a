// When saves are due by the clock. Each rank has its own view, and the ranks then vote.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace stretto::detail::inline training {

using Seconds = std::chrono::duration<double>;

constexpr Seconds usual_checkpoint_interval = std::chrono::minutes(20);

class SaveTiming {
 public:
  using Clock = std::chrono::system_clock;

  /// `bytes` are what this rank saves.
  SaveTiming(Clock::time_point now, std::uint64_t bytes, Seconds between_checkpoints,
             std::optional<Clock::time_point> deadline);

  void stepped(Clock::time_point now);
  void began_checkpoint();
  void ended_checkpoint(Seconds took);
  /// After a failure, a checkpoint that goes by the clock is due again within a minute.
  void failed_checkpoint();
  void began_snapshot();
  void ended_snapshot(Seconds took, bool was_kept);

  /// The training time since the last checkpoint that succeeded.
  Seconds unsaved() const { return now_ - last_saved_; }
  bool is_checkpoint_due() const;
  /// Whether the last snapshot's duration, background work included, is at most 1.5% of the time
  /// since it began, or 5% for the first two.
  bool is_snapshot_affordable() const;
  /// Whether another step and a save after it might pass the deadline.
  bool must_stop() const;

 private:
  const std::uint64_t bytes_;
  const Seconds between_checkpoints_;
  const std::optional<Clock::time_point> deadline_;
  const Clock::time_point start_;
  Clock::time_point now_;
  Clock::time_point last_checkpoint_;
  Clock::time_point last_saved_;
  Clock::time_point last_snapshot_;
  std::int64_t snapshots_ = 0;
  bool has_failed_ = false;
  Seconds longest_step_{};
  std::optional<Seconds> checkpoint_took_;
  /// The least time from the last snapshot to the next. Unknown while a snapshot is under way.
  std::optional<Seconds> snapshot_pause_ = Seconds{};
};

/// The sooner of `deadline` and the end of the Slurm allocation.
std::optional<SaveTiming::Clock::time_point> within_allocation(
    std::optional<SaveTiming::Clock::time_point> deadline);

}  // namespace stretto::detail::inline training
