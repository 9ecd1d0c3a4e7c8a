#include "stretto/strategies/sharding/sharding_actor.hpp"

namespace stretto::detail::inline strategies {

ShardingActor::ShardingActor(Collectives& collectives, Device& device, ShardingPlan plan,
                             std::unique_ptr<Exchange> exchange)
    : collectives_(collectives),
      device_(device),
      plan_(std::move(plan)),
      exchange_(std::move(exchange)),
      cache_(*exchange_, device, plan_.units, plan_.prefetches) {
  fill_pools();
}

// A peer may have begun a prefetch that still waits for its turn with this rank's strategy.
Future<> ShardingActor::on_stop() {
  const Promise<> over;
  exchange_->made().on_ready([over] { over.fulfil(); });
  return over.future();
}

// They are filled ahead, because by a backward pass LibTorch's cache may have taken the rest of a
// GPU.
void ShardingActor::fill_pools() {
  for (std::size_t pool = 0; pool < returned_.size(); ++pool) {
    while (returned_[pool].size() < plan_.pools[pool].depth) {
      returned_[pool].push_back(
          make_ready_future(device_.allocate(plan_.pools[pool].buffer_bytes)));
    }
  }
}

Future<Buffer> ShardingActor::handle(ChangeResidency request) {
  returned_ = {};
  plan_.pools = request.pools;
  cache_.keep(request.keeps);
  fill_pools();
  return make_ready_future(Buffer{});
}

void ShardingActor::handle(ShardsChanged message) {
  cache_.set_shards_ready(std::move(message.written));
  if (message.unit) cache_.prefetch_if_early(*message.unit);
}

Future<Buffer> ShardingActor::handle(BorrowBuffer request) {
  const auto pool = static_cast<std::size_t>(request.pool);
  std::deque<Future<Buffer>>& returned = returned_[pool];
  if (returned.size() < plan_.pools[pool].depth) {
    return make_ready_future(device_.allocate(plan_.pools[pool].buffer_bytes));
  }
  Future<Buffer> oldest = returned.front();
  returned.pop_front();
  return oldest;
}

Future<Buffer> ShardingActor::handle(ReduceGradient request) {
  FlatTransfer& transfer = request.transfer;
  const Buffer borrowed = transfer.whole;
  transfer.whole = borrowed.slice(0, transfer.shard.bytes * transfer.shard_group.size());
  auto [released, sum] = exchange_->reduce(transfer, request.replicas, request.dtype);
  if (request.host_copy) sum = copy_to_host(sum, *request.host_copy);
  if (request.pool) {
    // A sum that is bound for the host lies in the borrowed buffer until it has left.
    returned_[static_cast<std::size_t>(*request.pool)].push_back(
        (request.host_copy ? sum : released).then([buffer = borrowed](const Buffer& last) mutable {
          buffer.ready = last.ready;
          return buffer;
        }));
  }
  return sum;
}

Future<Buffer> ShardingActor::handle(ExchangeParts request) {
  return collectives_
      .all_to_all({std::move(request.members), Lane::reduce}, std::move(request.sends),
                  std::move(request.receives), {.label = request.label})
      .then([](const Ready& ready) { return Buffer{.ready = ready}; });
}

// The copy has a stream of its own, so that neither backward nor the next reduction waits for it.
Future<Buffer> ShardingActor::copy_to_host(const Future<Buffer>& sum, const Buffer& host_copy) {
  if (!offload_stream_) offload_stream_ = device_.create_stream();
  return sum.then([&device = device_, stream = *offload_stream_, host_copy](const Buffer& shard) {
    return device.copy(shard, host_copy, stream);
  });
}

}  // namespace stretto::detail::inline strategies
