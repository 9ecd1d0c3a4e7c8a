// The schedule of one candidate, drawn as a timeline.
#pragma once

#include <cstdint>
#include <string>

#include "apps/plan/request.hpp"
#include "stretto/runtime/support/json_text.hpp"
#include "stretto/strategies/pipeline/timetable.hpp"

namespace stretto::detail::inline apps {

/// Time is counted in the forward passes of an average rank.
struct Chart {
  /// A data rank has `rounds` microbatches in a step, and the chart shows only the first `drawn`.
  std::int64_t rounds = 0;
  std::int64_t drawn = 0;
  TaskOrder order;
  Timetable times;
};

Chart chart_of(const PlanRequest& request, const CandidateLayout& candidate);

/// A line for each pipeline rank, folded to fit a terminal.
std::string chart_text(const Chart& chart);
Json chart_json(const Chart& chart);

}  // namespace stretto::detail::inline apps
