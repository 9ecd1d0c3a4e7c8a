#include "stretto/training/checkpoints/timing.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace stretto::detail::inline training {
namespace {

using namespace std::chrono_literals;

constexpr double snapshot_overhead = 0.015;
// The first snapshot in each of the two buffers also pays for its pages.
constexpr double first_overhead = 0.05;
constexpr int first_snapshots = 2;
constexpr Seconds pause_without_room = 60s;
// Until a checkpoint has been timed, a rank is taken to write this fast to a busy file server.
constexpr double assumed_bytes_per_second = 50e6;

}  // namespace

SaveTiming::SaveTiming(Clock::time_point now, std::uint64_t bytes, Seconds between_checkpoints,
                       std::optional<Clock::time_point> deadline)
    : bytes_(bytes),
      between_checkpoints_(between_checkpoints),
      deadline_(deadline),
      start_(now),
      now_(now),
      last_checkpoint_(now),
      last_saved_(now),
      last_snapshot_(now) {}

void SaveTiming::stepped(Clock::time_point now) {
  longest_step_ = std::max<Seconds>(longest_step_, now - std::exchange(now_, now));
}

void SaveTiming::began_checkpoint() {
  last_checkpoint_ = now_;
  has_failed_ = false;
}

void SaveTiming::ended_checkpoint(Seconds took) {
  checkpoint_took_ = took;
  last_saved_ = last_checkpoint_;
}

void SaveTiming::failed_checkpoint() { has_failed_ = true; }

void SaveTiming::began_snapshot() {
  last_snapshot_ = now_;
  snapshot_pause_.reset();
}

void SaveTiming::ended_snapshot(Seconds took, bool was_kept) {
  const double overhead = snapshots_++ < first_snapshots ? first_overhead : snapshot_overhead;
  snapshot_pause_ = was_kept ? took / overhead : pause_without_room;
}

bool SaveTiming::is_checkpoint_due() const {
  const Seconds pause =
      has_failed_ ? std::min(between_checkpoints_, pause_without_room) : between_checkpoints_;
  return pause > 0s && now_ - last_checkpoint_ >= pause;
}

bool SaveTiming::is_snapshot_affordable() const {
  return snapshot_pause_ && now_ - last_snapshot_ >= *snapshot_pause_;
}

bool SaveTiming::must_stop() const {
  if (!deadline_) return false;
  const Seconds save =
      checkpoint_took_.value_or(Seconds(static_cast<double>(bytes_) / assumed_bytes_per_second));
  const Seconds to_exit = std::clamp<Seconds>((*deadline_ - start_) / 20, 1s, 30s);
  return *deadline_ - now_ <= 2 * (longest_step_ + save) + to_exit;
}

std::optional<SaveTiming::Clock::time_point> within_allocation(
    std::optional<SaveTiming::Clock::time_point> deadline) {
  const char* text = std::getenv("SLURM_JOB_END_TIME");
  const std::int64_t seconds = text ? std::strtoll(text, nullptr, 10) : 0;
  // A time beyond 32 bits is no real limit, and could overflow the clock.
  if (seconds <= 0 || seconds >> 32 != 0) return deadline;
  const SaveTiming::Clock::time_point end{std::chrono::seconds(seconds)};
  return std::min(deadline.value_or(end), end);
}

}  // namespace stretto::detail::inline training
