// What a rank sends in a step, and roughly how long the step then takes. The bytes follow from the
// engine's calls. The time is only good enough to put layouts in order.
#pragma once

#include <vector>

#include "apps/plan/model_parts.hpp"
#include "apps/plan/request.hpp"
#include "apps/plan/schedule_stats.hpp"

namespace stretto::detail::inline apps {

/// Bytes, by the group of the mesh that they go to.
struct SentParts {
  double data = 0;
  double pipeline = 0;
  double tensor = 0;

  double total() const { return data + pipeline + tensor; }
};

struct Traffic {
  /// What the busiest sender sends.
  SentParts sent;
  /// 0 for a model without shapes.
  double step_seconds = 0;
};

Traffic traffic_of(const PlanRequest& request, const CandidateLayout& candidate,
                   const std::vector<ModelPart>& model_parts, const ScheduleStats& stats);

}  // namespace stretto::detail::inline apps
