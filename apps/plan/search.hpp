// Tries the choices that a request leaves open, and puts the layouts in order.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/plan/memory.hpp"
#include "apps/plan/traffic.hpp"

namespace stretto::detail::inline apps {

/// A schedule is simulated task by task, so its size is bounded.
constexpr int most_planned_stages = 256;

struct Estimate {
  CandidateLayout candidate;
  Memory memory;
  Traffic traffic;
  double bubble = 0;
  bool fits = true;
};

/// One for each mesh, schedule and sharding mode, with the other choices at their best. Those that
/// fit come first, the fastest leading, and then the others, the smallest leading. Never empty:
/// throws a UsageError if no layout can work.
std::vector<Estimate> plan(const PlanRequest& request);

/// The memory of one valid candidate. Nothing if it is too large to plan.
std::optional<Memory> memory_of(const PlanRequest& request, const CandidateLayout& candidate);

/// The flags that make `stretto train` run it.
std::string flags_of(const CandidateLayout& candidate, const PlanRequest& request);

}  // namespace stretto::detail::inline apps
