#include "apps/plan/schedule_stats.hpp"

#include <algorithm>
#include <numeric>

#include "stretto/strategies/mesh/partition.hpp"
#include "stretto/strategies/pipeline/timetable.hpp"

namespace stretto::detail::inline apps {
namespace {

using Pass = Task::Pass;

/// For each stage, the most microbatches that have had the `first` pass and not yet the `last`.
std::vector<double> most_between(const TaskOrder& order, Pass first, Pass last) {
  std::vector<double> now(order.stages);
  std::vector<double> most(order.stages);
  for (const Task& task : order.by_rank | std::views::join) {
    if (task.pass == first) most[task.stage] = std::max(most[task.stage], ++now[task.stage]);
    if (task.pass == last) --now[task.stage];
  }
  return most;
}

}  // namespace

ScheduleSimulator::ScheduleSimulator(const PlanRequest& request, const PipelineOptions& pipeline)
    : pipeline_(pipeline) {
  const std::vector<double> costs = request.model.costs(request.seq_len);
  pipeline_.blocks_per_stage = split_into_stages(costs, pipeline);
  const double mean = std::reduce(costs.begin(), costs.end()) / pipeline.ranks;
  std::vector<double> by_rank(pipeline.ranks);
  auto next = costs.begin();
  for (const int blocks : blocks_per_stage()) {
    const double cost = std::reduce(next, next + blocks) / mean;
    by_rank[forward_.size() % by_rank.size()] += cost;
    forward_.push_back(cost);
    next += blocks;
  }
  busiest_ = std::ranges::max(by_rank);
}

std::vector<StageCost> ScheduleSimulator::costs(bool recompute) const {
  std::vector<StageCost> costs;
  costs.reserve(forward_.size());
  for (const double cost : forward_) costs.push_back({cost, recompute ? 2 * cost : cost, cost});
  return costs;
}

ScheduleStats ScheduleSimulator::simulate(std::int64_t rounds, bool recompute) const {
  const TaskOrder order = order_tasks(pipeline_, rounds, /*trains=*/true);
  const double passes = recompute ? 4 : 3;
  ScheduleStats stats{
      .length = time_tasks(order, costs(recompute)).length / (passes * busiest_),
      .in_flight_by_stage = most_between(order, Pass::forward,
                                         order.splits_backward ? Pass::weights : Pass::backward),
      .deferred_by_stage = order.splits_backward
                               ? most_between(order, Pass::backward, Pass::weights)
                               : std::vector<double>(order.stages)};
  for (int rank = 0; rank < pipeline_.ranks; ++rank) {
    stats.in_flight_by_rank.push_back(static_cast<double>(most_in_flight(order, rank)));
  }
  return stats;
}

// Once a pipeline is full, each further microbatch takes the busiest rank's time.
ScheduleStats ScheduleSimulator::of(std::int64_t rounds, bool recompute) {
  const std::int64_t ranks = pipeline_.ranks;
  const std::int64_t simulated = std::min(rounds, (2 * ranks) + (rounds % ranks));
  const auto [known, is_new] = simulated_.try_emplace({simulated, recompute});
  if (is_new) known->second = simulate(simulated, recompute);

  ScheduleStats stats = known->second;
  const auto further = static_cast<double>(rounds - simulated);
  stats.length += further;
  stats.bubble = std::max(0., 1 - (static_cast<double>(rounds) / (stats.length * busiest_)));
  if (ranks > 1 && pipeline_.schedule == PipelineSchedule::gpipe) {
    for (double& held : stats.in_flight_by_stage) held += further;
    for (double& held : stats.in_flight_by_rank) held += further;
  }
  return stats;
}

}  // namespace stretto::detail::inline apps
