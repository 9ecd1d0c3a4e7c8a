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
  /// True if this same job saved it, before a restart.
  bool is_own = false;
};

/// Describes the state that a Checkpointer would restore. It reads no weights, so it can be called
/// before the engine is made. Every rank calls it. Throws a UsageError if the state belongs to
/// another run, and --resume was not given.
std::optional<SavedRun> saved_run(const World& world, const TrainSettings& settings);

class TrainerState {
 public:
  /// Adds this state to the checkpointer, and restores. Returns the number of steps that are done.
  /// Throws a UsageError if this run may not resume from them.
  std::int64_t restore(Checkpointer& checkpointer, const TrainSettings& settings, const Pins& pins,
                       const std::function<void(const CheckpointEvent&)>& report);

  /// The samples of all steps so far, which need not have had the same batch size.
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
