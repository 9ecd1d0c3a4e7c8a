// Which ranks share what. DDP, ZeRO and FSDP are one mechanism: a gradient is reduce-scattered
// within a shard group and all-reduced across its replicas. DDP is shard groups of one rank.
#pragma once

#include <vector>

#include "stretto/runtime/types.hpp"
#include "stretto/strategies/engine_options.hpp"
#include "stretto/strategies/shard_spec.hpp"

namespace stretto::detail::inline strategies {

struct DataGroups {
  /// `members` are ranks of the job, and `index` is this one's place among them.
  DataGroups(std::vector<Rank> members, int index, const EngineOptions& options);
  /// Those of `all` that hold the same experts as this rank.
  static DataGroups of_experts(const DataGroups& all, EngineOptions options);

  int size() const { return static_cast<int>(everyone.size()); }
  int shards() const { return static_cast<int>(shard_group.size()); }
  /// This rank's place among the replicas.
  int replica() const { return index / shards(); }
  /// Whether gradients go straight to their owners. See sharding/direct_reductions.hpp.
  bool reduces_directly() const { return sums_in_order || wire != Wire::fp32; }
  bool is_hybrid() const { return shards() > 1 && replicas.size() > 1; }

  std::vector<Rank> everyone;
  int index;
  /// The ranks that hold one whole model between them, and this rank's place there.
  std::vector<Rank> shard_group;
  int shard = 0;
  /// The ranks that hold the same shard. Where a value must count once, the first of them adds it.
  std::vector<Rank> replicas;
  bool is_first_replica = true;

  bool shards_gradients = false;
  bool shards_parameters = false;
  /// A rank that is alone sends nothing, and so rounds nothing.
  Wire wire = Wire::fp32;
  /// Each pass is reduced by itself, in the order of the microbatches.
  bool sums_in_order = false;
  /// Which of the equal parts of a stack of experts these ranks hold.
  TensorPlace experts;
};

}  // namespace stretto::detail::inline strategies
