// Keeps a checkpointer whose engines have only some of the job's ranks aligned with the job's other
// checkpointers. CommonStep has the rules. Every call is collective over those ranks.
#pragma once

#include <deque>

#include "stretto/actors/snapshots/common_step.hpp"
#include "stretto/training/checkpoints/stores/stores.hpp"

namespace stretto::detail::inline training {

class SubsetPeers {
 public:
  /// Whether a checkpointer on this World may have any peers.
  static bool are_possible(const World& world);

  /// It adds itself to `state`, so that a later job knows whom to wait for.
  /// `ordinal` counts those that this rank has had before.
  SubsetPeers(const World& world, SavedState& state, int ordinal);

  AgreedStep agree(const Stores& stores, std::int64_t every_steps);
  /// The message's `checkpointer` is filled in here.
  Saves reach(ReachStep reach);

  void saved(std::int64_t step);
  /// How many of the newest checkpoints to keep, a new one included, so that one remains which all
  /// peers have too.
  int checkpoints_needed() const;

 private:
  World world_;
  CheckpointerId id_;
  DueSaves last_;
  std::deque<std::int64_t> saved_;
};

}  // namespace stretto::detail::inline training
