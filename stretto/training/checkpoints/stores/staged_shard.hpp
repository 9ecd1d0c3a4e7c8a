// A rank's shard of the state at one step, for another thread to write while training goes on.
// Weights and optimizer state are not copied: the next update waits until they have been read.
#pragma once

#include "stretto/launch/faults.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/tensors/staging.hpp"
#include "stretto/training/checkpoints/stores/saved_state.hpp"

namespace stretto::detail::inline training {

class StagedShard {
 public:
  /// Construct it on the thread that drives the engines.
  StagedShard(const World& world, const SavedState& state, std::int64_t step);

  std::int64_t step() const { return step_; }
  std::uint64_t bytes() const { return writer_.bytes(); }
  /// Copies all values to their places in `file` at once, and lets the engines go on. write() then
  /// takes them from there.
  void stage_in(const Buffer& file);
  /// Call it at most once. It lets the engines go on, as destroying it does.
  ShardDigest write(FaultPoint point, const ShardWriter::Sink& sink);

 private:
  RankRuntime& runtime_;
  const std::int64_t step_;
  /// The engines' next updates wait for as long as this promise lives.
  std::optional<Promise<>> read_{std::in_place};
  std::vector<StateTensor> tensors_;
  /// It is constructed after `tensors_`, since some of those are copies that are still being made.
  BackgroundReader reader_;
  ShardWriter writer_;
};

}  // namespace stretto::detail::inline training
