// Estimates a rank's memory. It mirrors the engine, and bench/plan_memory.py compares the two.
#pragma once

#include <vector>

#include "apps/plan/model_parts.hpp"
#include "apps/plan/request.hpp"
#include "apps/plan/schedule_stats.hpp"
#include "stretto/strategies/sharding/residency.hpp"

namespace stretto::detail::inline apps {

/// Bytes at the peak of a step. The total and the reports take every field, and the reports show
/// its name.
struct MemoryParts {
  /// In the type that is computed with.
  double weights = 0;
  double gradients = 0;
  /// The optimizer's moments, and fp32 master weights unless the weights are fp32 themselves.
  double optimizer = 0;
  /// For gathering and reducing.
  double buffers = 0;
  /// This includes the gradients that pass through autograd.
  double activations = 0;
  /// Code, threads, and the workspace of libraries.
  double process = 0;
  /// What the allocator keeps in the gaps between all these.
  double slack = 0;
  /// Negative: the room that gradients take over from activations, which is counted twice above.
  double reused = 0;
};

struct Memory {
  MemoryParts parts;
  /// The most until the last step has ended, which `peak_rss_bytes` measures.
  double training_bytes = 0;
  /// The peak if saving the model is included.
  double peak_bytes = 0;
  /// Host memory for snapshots, in addition to the parts. A run that has no room for them goes on
  /// without.
  double snapshot_bytes = 0;
  /// Offloaded state in host memory. On a CPU it is counted among the parts instead.
  double offloaded_bytes = 0;
};

/// What automatic sharding would choose for a rank, if the estimates were its measurements.
struct AutoChoice {
  /// The root unit, and then each block.
  Workload units;
  Residencies choices;
};

AutoChoice auto_choice_of(const ModelPart& model_part, const PlanRequest& request,
                          const CandidateLayout& candidate, const ScheduleStats& stats);

/// The memory of the rank that needs most.
Memory memory_of(const PlanRequest& request, const CandidateLayout& candidate,
                 const std::vector<ModelPart>& model_parts, const ScheduleStats& stats);

}  // namespace stretto::detail::inline apps
