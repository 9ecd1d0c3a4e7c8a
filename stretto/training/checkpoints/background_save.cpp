#include "stretto/training/checkpoints/background_save.hpp"

namespace stretto::detail::inline training {

void BackgroundSave::start(const World& world, const SavedState& state, std::int64_t step,
                           Save save) {
  RankContext& rank_context = *WorldAccess::rank_context(world);
  const TimePoint began = rank_context.runtime().now();
  const Promise<SaveResult> outcome;
  auto work = [&rank_context, began, outcome, save = std::move(save),
               staged_shard = std::make_shared<StagedShard>(world, state, step)]() mutable {
    RankRuntime& runtime = rank_context.runtime();
    try {
      rank_context.adopt_thread();
      SaveResult result{.step = staged_shard->step(), .problem = save(*staged_shard)};
      staged_shard.reset();
      if (!result.problem) runtime.committed(result.step);
      result.took = runtime.now() - began;
      outcome.fulfil(std::move(result));
    } catch (...) {
      staged_shard.reset();
      // Fail the job now: other ranks wait for this one, and its training thread may not collect
      // the result for a long time.
      runtime.fail(std::current_exception());
      outcome.fail(std::current_exception());
    }
  };
  thread_ = start_thread(std::move(work));
  result_ = outcome.future();
}

std::optional<SaveResult> BackgroundSave::collect(bool waits) {
  if (!result_ || (!waits && !result_->ready())) return std::nullopt;
  thread_.reset();
  return std::exchange(result_, std::nullopt).value().get();
}

}  // namespace stretto::detail::inline training
