#include "stretto/training/checkpoints/background_save.hpp"

namespace stretto::detail::inline training {

void BackgroundSave::start(const World& world, const SavedState& state, std::int64_t step,
                           Save save) {
  const TimePoint began = std::chrono::steady_clock::now();
  auto work = [&rank_context = *WorldAccess::rank_context(world), began,
               save = std::move(save)](std::unique_ptr<StagedShard> staged_shard) {
    RankRuntime& runtime = rank_context.runtime();
    try {
      rank_context.adopt_thread();
      SaveResult result{.step = staged_shard->step(), .problem = save(*staged_shard)};
      if (!result.problem) runtime.committed(result.step);
      result.took = std::chrono::steady_clock::now() - began;
      return result;
    } catch (...) {
      // Fail the job now: other ranks wait for this one, and its training thread may not collect
      // the result for a long time.
      runtime.fail(std::current_exception());
      throw;
    }
  };
  result_ = std::async(std::launch::async, work, std::make_unique<StagedShard>(world, state, step));
}

std::optional<SaveResult> BackgroundSave::collect(bool waits) {
  if (!result_.valid() || (!waits && result_.wait_for(Seconds{}) != std::future_status::ready))
    return std::nullopt;
  return result_.get();
}

}  // namespace stretto::detail::inline training
