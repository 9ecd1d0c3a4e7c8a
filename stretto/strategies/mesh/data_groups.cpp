#include "stretto/strategies/mesh/data_groups.hpp"

#include <fmt/format.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline strategies {

DataGroups::DataGroups(std::vector<Rank> members, int index, const EngineOptions& options)
    : everyone(std::move(members)), index(index) {
  int width = options.shard_group == 0 ? size() : options.shard_group;
  if (width < 0 || size() % width != 0) {
    throw UsageError(fmt::format("shard groups of {} do not divide {} ranks", width, size()));
  }
  if (options.sharding == Sharding::ddp) width = 1;

  shard = index % width;
  is_first_replica = index < width;
  for (int other = 0; other < size(); ++other) {
    if (other / width == index / width) shard_group.push_back(everyone[other]);
    if (other % width == shard) replicas.push_back(everyone[other]);
  }
  shards_gradients = width > 1 && options.sharding >= Sharding::zero2;
  shards_parameters = width > 1 && options.sharding >= Sharding::fsdp;
  wire = size() > 1 ? options.wire : Wire::fp32;
  sums_in_order = options.reproducible;
}

DataGroups DataGroups::of_experts(const DataGroups& all, EngineOptions options) {
  const int parts = options.planned ? options.planned->expert : 1;
  if (parts < 1 || all.size() % parts != 0) {
    throw UsageError(fmt::format("{} expert ranks do not divide {} data ranks", parts, all.size()));
  }
  if (all.shards() % parts != 0 && parts % all.shards() != 0) {
    throw UsageError(
        fmt::format("of {} expert ranks and shard groups of {}, one must divide the other", parts,
                    all.shards()));
  }
  std::vector<Rank> members;
  for (int other = all.index % parts; other < all.size(); other += parts) {
    members.push_back(all.everyone[other]);
  }
  options.shard_group = std::max(all.shards() / parts, 1);
  DataGroups groups(std::move(members), all.index / parts, options);
  groups.experts = {all.index % parts, parts};
  return groups;
}

}  // namespace stretto::detail::inline strategies
