// The length, the bubble and the microbatches in flight of a pipeline's step. They are found by
// simulating the engine's own schedule, with transfers that take no time.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "apps/plan/request.hpp"
#include "stretto/strategies/pipeline/timetable.hpp"

namespace stretto::detail::inline apps {

struct ScheduleStats {
  /// The length of a step, where the busiest rank takes 1 for a microbatch.
  double length = 0;
  /// The part of the step that the ranks spend idle.
  double bubble = 0;
  /// The most microbatches that each stage holds at once, and each rank in all its stages.
  std::vector<double> in_flight_by_stage;
  std::vector<double> in_flight_by_rank;
  /// The most microbatches that wait in each stage for their deferred weight gradients.
  std::vector<double> deferred_by_stage;
};

/// Simulates one pipeline over one model, and caches the results.
class ScheduleSimulator {
 public:
  ScheduleSimulator(const PlanRequest& request, const PipelineOptions& pipeline);

  const std::vector<int>& blocks_per_stage() const { return pipeline_.blocks_per_stage; }
  /// A rank's forward passes over one microbatch take 1 on average.
  std::vector<StageCost> costs(bool recompute) const;
  /// `rounds` is the number of microbatches. Only the first few are simulated, so a large number
  /// costs no more.
  ScheduleStats of(std::int64_t rounds, bool recompute);

 private:
  ScheduleStats simulate(std::int64_t rounds, bool recompute) const;

  PipelineOptions pipeline_;
  std::vector<double> forward_;
  /// The busiest rank's forward passes, on the same scale.
  double busiest_ = 0;
  std::map<std::pair<std::int64_t, bool>, ScheduleStats> simulated_;
};

}  // namespace stretto::detail::inline apps
