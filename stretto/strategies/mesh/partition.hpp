// Which rank has which place in the mesh, and which blocks each stage has. Pure functions.
#pragma once

#include <vector>

#include "stretto/runtime/types.hpp"
#include "stretto/strategies/modes.hpp"

namespace stretto::detail::inline strategies {

/// How many data-parallel ranks are left. Throws UsageError if the mesh does not fit.
int count_data_ranks(int ranks, int pipeline, int tensor);

/// The ranks in the mesh's order: tensor varies fastest, then data, then pipeline. `hosts` has each
/// rank's host. As many tensor groups as can lie within one host do, and rank 0 comes first.
std::vector<Rank> arrange(const std::vector<int>& hosts, int tensor);

int count_stages(const PipelineOptions& pipeline);

/// How many blocks each stage has: as the options say, or so that the greatest cost of a stage is
/// least. Throws UsageError if that cannot be.
std::vector<int> split_into_stages(const std::vector<double>& costs,
                                   const PipelineOptions& pipeline);

}  // namespace stretto::detail::inline strategies
