// One save at a time, on a thread of its own.
#pragma once

#include "stretto/runtime/threads.hpp"
#include "stretto/training/checkpoints/stores/staged_shard.hpp"
#include "stretto/training/checkpoints/timing.hpp"

namespace stretto::detail::inline training {

struct SaveResult {
  std::int64_t step = 0;
  std::optional<FileError> problem;
  Seconds took{};
};

/// The destructor waits for the save. That cannot hang, because a failure of the job fails every
/// collective.
class BackgroundSave {
 public:
  using Save = std::function<std::optional<FileError>(StagedShard&)>;

  /// The previous save must have been collected. If `save` throws, the job fails.
  void start(const World& world, const SavedState& state, std::int64_t step, Save save);
  /// Nothing if none was started, or it is still running and `waits` is false.
  std::optional<SaveResult> collect(bool waits);
  /// True from the start of a save until it is collected.
  bool is_under_way() const { return result_.has_value(); }

 private:
  std::optional<Future<SaveResult>> result_;
  Thread thread_;
};

}  // namespace stretto::detail::inline training
