#include "stretto/strategies/pipeline/schedules.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "stretto/strategies/mesh/partition.hpp"

namespace stretto::detail::inline strategies {
namespace {

using Pass = Task::Pass;

// A rank takes a group of microbatches through all its chunks before it starts the next group. A
// group of fewer than one for each rank would leave it waiting for its own outputs to come round.
std::vector<std::int64_t> group_sizes(std::int64_t microbatches, int ranks) {
  const std::int64_t groups = std::max<std::int64_t>(1, microbatches / ranks);
  std::vector<std::int64_t> sizes(groups, microbatches / groups);
  for (std::int64_t group = 0; group < microbatches % groups; ++group) ++sizes[group];
  return sizes;
}

std::vector<Task> sweep(Pass pass, const std::vector<std::int64_t>& groups, int rank, int ranks,
                        int chunks) {
  std::vector<Task> tasks;
  std::int64_t first = 0;
  for (const std::int64_t size : groups) {
    for (int turn = 0; turn < chunks; ++turn) {
      const int chunk = pass == Pass::forward ? turn : chunks - 1 - turn;
      for (std::int64_t index = first; index < first + size; ++index) {
        tasks.push_back({pass, (chunk * ranks) + rank, index});
      }
    }
    first += size;
  }
  return tasks;
}

// Forward runs `lead` tasks ahead of backward, and the weights' gradients `lag` behind it.
std::vector<Task> merge(const std::vector<Task>& forward, const std::vector<Task>& backward,
                        std::int64_t lead, std::optional<std::int64_t> lag) {
  std::vector<Task> tasks;
  const std::int64_t count = std::ssize(forward);
  auto take = [&](const std::vector<Task>& list, std::int64_t index, Pass pass) {
    if (index < 0 || index >= count) return;
    tasks.push_back({pass, list[index].stage, list[index].microbatch});
  };
  for (std::int64_t turn = -lead; turn < count + lag.value_or(0); ++turn) {
    take(forward, turn + lead, Pass::forward);
    take(backward, turn, Pass::backward);
    if (lag) take(backward, turn - *lag, Pass::weights);
  }
  return tasks;
}

}  // namespace

std::optional<Task> TaskOrder::source_of(const Task& task) const {
  const int stage = task.pass == Pass::forward ? task.stage - 1 : task.stage + 1;
  if (task.pass == Pass::weights || stage < 0 || stage == stages) return std::nullopt;
  return Task{task.pass, stage, task.microbatch};
}

TaskOrder order_tasks(const PipelineOptions& pipeline, std::int64_t microbatches, bool trains) {
  const int ranks = pipeline.ranks;
  const auto schedule = ranks == 1 ? PipelineSchedule::one_f_one_b : pipeline.schedule;
  TaskOrder order{.stages = count_stages(pipeline),
                  .splits_backward = schedule == PipelineSchedule::zero_bubble};
  const int chunks = order.stages / ranks;
  const std::vector<std::int64_t> groups = group_sizes(microbatches, ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<Task> forward = sweep(Pass::forward, groups, rank, ranks, chunks);
    if (!trains) {
      order.by_rank.push_back(std::move(forward));
      continue;
    }
    const std::int64_t later_ranks = ranks - 1 - rank;
    std::int64_t lead = chunks == 1 ? later_ranks : (2 * later_ranks) + ((chunks - 1) * groups[0]);
    if (schedule == PipelineSchedule::gpipe) lead = microbatches;
    const auto lag = order.splits_backward ? std::optional<std::int64_t>(rank) : std::nullopt;
    order.by_rank.push_back(
        merge(forward, sweep(Pass::backward, groups, rank, ranks, chunks), lead, lag));
  }
  return order;
}

std::int64_t most_in_flight(const TaskOrder& order, int rank) {
  const Pass last = order.splits_backward ? Pass::weights : Pass::backward;
  std::int64_t held = 0;
  std::int64_t most = 0;
  for (const Task& task : order.by_rank[rank]) {
    if (task.pass == Pass::forward) most = std::max(most, ++held);
    if (task.pass == last) --held;
  }
  return most;
}

std::string describe(const Task& task) {
  constexpr std::array passes{"forward", "backward", "weight"};
  return fmt::format("the {} pass of microbatch {} in stage {}",
                     passes[static_cast<int>(task.pass)], task.microbatch, task.stage);
}

}  // namespace stretto::detail::inline strategies
