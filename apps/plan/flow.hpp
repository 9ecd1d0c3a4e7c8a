// How microbatches flow through a pipeline, found by playing the engine's own schedule with free
// transfers.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "apps/plan/request.hpp"
#include "stretto/strategies/pipeline/timetable.hpp"

namespace stretto::detail::inline apps {

struct Flow {
  /// The length of a step, where the busiest rank takes 1 for a microbatch.
  double length = 0;
  /// The part of the step that the ranks spend idle.
  double bubble = 0;
  /// The most microbatches that each stage holds at once, and each rank in all its stages.
  std::vector<double> held_by_stage;
  std::vector<double> held_by_rank;
  /// The most that wait in each stage for their weights' gradients.
  std::vector<double> deferred_by_stage;
};

/// One pipeline over one model. It remembers what it has played.
class Flows {
 public:
  Flows(const PlanRequest& request, const PipelineOptions& pipeline);

  const std::vector<int>& blocks_per_stage() const { return pipeline_.blocks_per_stage; }
  /// A rank's forward passes over one microbatch take 1 on average.
  std::vector<StageCost> costs(bool recompute) const;
  /// Its time does not grow with `rounds`.
  Flow of(std::int64_t rounds, bool recompute);

 private:
  Flow play(std::int64_t rounds, bool recompute) const;

  PipelineOptions pipeline_;
  std::vector<double> forward_;
  /// The busiest rank's forward passes, on the same scale.
  double busiest_ = 0;
  std::map<std::pair<std::int64_t, bool>, Flow> played_;
};

}  // namespace stretto::detail::inline apps
