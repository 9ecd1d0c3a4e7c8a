// Makes the collective calls of DDP, ZeRO and FSDP for one engine, while the user's thread
// computes: it all-gathers parameters and reduces gradients. It owns the buffers that units are
// gathered into and that sharded gradients are reduced from.
//
// Each handler makes its collective calls before it first awaits, so their order is that of the
// messages, which is that of the program.
#pragma once

#include <array>
#include <deque>

#include "stretto/runtime/actor.hpp"
#include "stretto/strategies/sharding/gather_cache.hpp"

namespace stretto::detail::inline strategies {

/// Units' gradients and the root's buckets differ much in size, so each has its own buffers.
enum class GradientPool { units, root };

struct AcquireUnit {
  static constexpr bool local_only = true;
  using Reply = Gathered;
  std::size_t unit;
  Phase phase;
};

struct ReleaseUnit {
  static constexpr bool local_only = true;
  std::size_t unit;
  std::shared_ptr<Event> last_use;
};

/// The reply means that no gather reads the shards any more.
struct ShardsWillChange {
  static constexpr bool local_only = true;
  using Reply = Buffer;
};

struct ShardsChanged {
  static constexpr bool local_only = true;
  std::shared_ptr<Event> written;
  /// If set, only this unit's shards are final yet.
  std::optional<std::size_t> unit;
};

/// The reply means that no gather is under way.
struct AwaitGathers {
  static constexpr bool local_only = true;
  using Reply = Buffer;
};

/// All-gathers the updated shards of a flat that every rank holds whole.
struct AllGatherShards {
  static constexpr bool local_only = true;
  using Reply = Buffer;
  FlatTransfer transfer;
};

struct BorrowBuffer {
  static constexpr bool local_only = true;
  using Reply = Buffer;
  GradientPool pool;
};

/// Sums `whole` over the data ranks, and leaves this rank's range of the sum in `shard`. That is a
/// reduce-scatter within the shard group, and then an all-reduce across the replicas, if any are
/// given.
struct ReduceGradient {
  static constexpr bool local_only = true;
  using Reply = Buffer;
  FlatTransfer transfer;
  std::vector<Rank> replicas;
  DType dtype;
  /// Where `whole` was borrowed from, and goes back to.
  std::optional<GradientPool> pool;
  /// With offload, the host memory that the sum is then copied to.
  std::optional<Buffer> host_copy;
};

/// An all-to-all of gradients, straight to their owners. The reply has only the event.
struct ExchangeParts {
  static constexpr bool local_only = true;
  using Reply = Buffer;
  std::string label;
  std::vector<Rank> members;
  std::vector<Buffer> sends;
  std::vector<Buffer> receives;
};

/// These three are for a user's strategy. See Exchange.
struct BeginStep {
  static constexpr bool local_only = true;
  std::int64_t step;
};

struct AfterUpdate {
  static constexpr bool local_only = true;
  using Reply = Buffer;
  std::int64_t step;
  std::vector<Buffer> masters;
};

struct AwaitCalls {
  static constexpr bool local_only = true;
  using Reply = void;
};

struct PoolSize {
  std::size_t buffer_bytes = 0;
  /// A borrower waits for a reduction, rather than add a buffer, once this many have come back.
  std::size_t depth = 0;
};
using PoolSizes = std::array<PoolSize, 2>;

/// Frees all buffers, none of which may be in use, and goes on with these. The reply means that it
/// has.
struct ChangeResidency {
  static constexpr bool local_only = true;
  using Reply = Buffer;
  /// By unit: whether it stays gathered until its shards change.
  std::vector<bool> keeps;
  PoolSizes pools;
};

struct ShardingPlan {
  std::vector<GatherPlan> units;
  bool prefetches = true;
  PoolSizes pools;
};

class ShardingActor : public Actor {
 public:
  using Accepts = Messages<AcquireUnit, ReleaseUnit, ShardsWillChange, ShardsChanged, AwaitGathers,
                           AllGatherShards, BorrowBuffer, ReduceGradient, ExchangeParts,
                           ChangeResidency, BeginStep, AfterUpdate, AwaitCalls>;

  ShardingActor(Collectives& collectives, Device& device, ShardingPlan plan,
                std::unique_ptr<Exchange> exchange);

  Future<Gathered> handle(AcquireUnit request) {
    return cache_.acquire(request.unit, request.phase);
  }
  void handle(ReleaseUnit message) { cache_.release(message.unit, std::move(message.last_use)); }
  Future<Buffer> handle(ShardsWillChange /*request*/) { return cache_.clear(); }
  void handle(ShardsChanged message);
  Future<Buffer> handle(AwaitGathers /*request*/) { return cache_.idle(); }
  Future<Buffer> handle(const AllGatherShards& request) {
    return exchange_->gather(request.transfer, {});
  }
  Future<Buffer> handle(BorrowBuffer request);
  Future<Buffer> handle(ReduceGradient request);
  Future<Buffer> handle(ExchangeParts request);
  Future<Buffer> handle(ChangeResidency request);
  void handle(BeginStep message) { exchange_->begin_step(message.step); }
  Future<Buffer> handle(const AfterUpdate& request) {
    return exchange_->after_update(request.step, request.masters);
  }
  Future<> handle(AwaitCalls /*request*/) { return exchange_->made(); }

 private:
  Future<> on_stop() override;
  void fill_pools();
  Future<Buffer> copy_to_host(const Future<Buffer>& sum, const Buffer& host_copy);

  Collectives& collectives_;
  Device& device_;
  ShardingPlan plan_;
  std::unique_ptr<Exchange> exchange_;
  GatherCache cache_;
  // Oldest first. Each is ready when its buffer is free.
  std::array<std::deque<Future<Buffer>>, 2> returned_;
  std::optional<Stream> offload_stream_;
};

}  // namespace stretto::detail::inline strategies
