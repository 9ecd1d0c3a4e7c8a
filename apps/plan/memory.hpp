// What a rank holds. It mirrors the engine, and bench/plan_memory.py compares the two.
#pragma once

#include <vector>

#include "apps/plan/flow.hpp"
#include "apps/plan/model_parts.hpp"
#include "apps/plan/request.hpp"

namespace stretto::detail::inline apps {

/// Bytes at the peak of a step. The total and the reports take every field, by its name.
struct MemoryParts {
  /// In the type that is computed with.
  double weights = 0;
  double gradients = 0;
  /// Its moments and, unless the weights are fp32, their masters.
  double optimizer = 0;
  /// For gathering and reducing.
  double buffers = 0;
  /// With the gradients that pass through autograd.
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
  /// The same, with saving the model.
  double peak_bytes = 0;
  /// In host memory, beside these. Without room for them, a run goes on without.
  double snapshot_bytes = 0;
  /// In host memory, beside a GPU's. On a CPU they are among the parts.
  double offloaded_bytes = 0;
};

/// Of the rank that needs most.
Memory memory_of(const PlanRequest& request, const Candidate& candidate,
                 const std::vector<ModelPart>& model_parts, const Flow& flow);

}  // namespace stretto::detail::inline apps
