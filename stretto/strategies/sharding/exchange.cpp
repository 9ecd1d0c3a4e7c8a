#include "stretto/strategies/sharding/exchange.hpp"

namespace stretto::detail::inline strategies {

Future<Buffer> CollectiveExchange::gather(const FlatTransfer& transfer,
                                          std::optional<Future<Buffer>> after) {
  return collectives_.all_gather(group(transfer.shard_group, Lane::gather), transfer.shard,
                                 transfer.whole, DType::uint8,
                                 {.label = transfer.label, .after = std::move(after)});
}

Exchange::Reduced CollectiveExchange::reduce(const FlatTransfer& transfer,
                                             const std::vector<Rank>& replicas, DType dtype) {
  const auto& [flat, label, shard_group, shard, whole] = transfer;
  Future<Buffer> scattered = make_ready_future(shard);
  // A rank that is a group to itself has `shard` in `whole` already, unless a strategy asks.
  if (shard_group.size() > 1 || shard.data != whole.data) {
    scattered = collectives_.reduce_scatter(group(shard_group, Lane::reduce), whole, shard, dtype,
                                            Reduction::sum, {.label = label});
  }
  if (replicas.size() <= 1) return {scattered, scattered};
  return {scattered, collectives_.all_reduce(group(replicas, Lane::reduce), shard, dtype,
                                             Reduction::sum, {.label = label, .after = scattered})};
}

}  // namespace stretto::detail::inline strategies
