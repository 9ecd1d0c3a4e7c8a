// Which ways of spreading a model over ranks can work, judged from its outline alone.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "apps/models/outline.hpp"
#include "stretto/strategies/modes.hpp"

namespace stretto::detail::inline apps {

struct RunLayout {
  int ranks = 1;
  PipelineOptions pipeline;
  TensorParallelOptions tensor;
  /// As in EngineOptions: among the data ranks, and 0 is all of them.
  int shard_group = 0;

  int data_ranks() const { return ranks / pipeline.ranks / tensor.ranks; }
};

/// Why it cannot work, in terms of the flags, or nothing if it can.
std::optional<std::string> fault_of(const RunLayout& layout, const ModelOutline& model,
                                    std::int64_t seq_len);

/// Every pair of pipeline and tensor sizes that works on the ranks of `wanted`, the nearest to its
/// own first. Each keeps as much of its other options as it can. Never empty.
std::vector<RunLayout> working_layouts(const RunLayout& wanted, const ModelOutline& model,
                                       std::int64_t seq_len);

/// Throws a UsageError with the layout's fault and the nearest layouts that have none.
void check_layout(const RunLayout& layout, const ModelOutline& model, std::int64_t seq_len);

/// "-n 8 --pipeline 2 --tensor 2", without the flags that are at their defaults.
std::string flags_of(const RunLayout& layout);

/// "2 data x 2 pipeline x 1 tensor ranks; 1f1b, with 4 + 2 blocks in the stages", of one that
/// works.
std::string describe(const RunLayout& layout, const ModelOutline& model, std::int64_t seq_len);

}  // namespace stretto::detail::inline apps
