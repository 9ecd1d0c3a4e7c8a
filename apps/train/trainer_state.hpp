// What a checkpoint of `stretto train` has beside the engine's state.
#pragma once

#include "apps/settings/pins.hpp"
#include "apps/train/defaults.hpp"
#include "apps/train/divergence.hpp"
#include "stretto/training/checkpointer.hpp"

namespace stretto::detail::inline apps {

struct SavedRun {
  StoredChoices choices;
  SavedInputs inputs;
  /// This job has saved it, and has since been restarted.
  bool is_own = false;
};

/// Of the state that a Checkpointer would restore. It reads no weights, so it can come before the
/// engine. Every rank calls it. Throws a UsageError if that is not this run's to go on from.
std::optional<SavedRun> saved_run(const World& world, const TrainSettings& settings);

class TrainerState {
 public:
  /// Adds itself, and restores. Returns the steps that are done. Throws a UsageError if they are
  /// not this run's to go on from.
  std::int64_t restore(Checkpointer& checkpointer, const TrainSettings& settings, const Pins& pins,
                       const std::function<void(const CheckpointEvent&)>& report);

  /// Of all steps so far, which need not have had one batch size.
  std::int64_t samples = 0;
  Divergence divergence;

 private:
  /// Dropout's masks depend on it.
  std::int64_t micro_batch_ = 0;
  /// Tells one job from another, and stays the same through its restarts.
  double start_time_ = 0;
  std::string settings_;
  std::string config_;
  std::string source_;
  std::string inputs_;
};

}  // namespace stretto::detail::inline apps
