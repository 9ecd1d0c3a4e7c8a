// What all parts of one engine share.
#pragma once

#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/strategies/mesh.hpp"
#include "stretto/strategies/model/parameter_table.hpp"
#include "stretto/strategies/sharding/sharding_actor.hpp"
#include "stretto/tensors/rank_context.hpp"

namespace stretto::detail::inline strategies {

struct EngineContext {
  EngineContext(const World& world, const EngineOptions& options);
  EngineContext(const EngineContext&) = delete;
  EngineContext& operator=(const EngineContext&) = delete;

  /// Sends a request to the sharding actor. It needs no deadline of its own, because the
  /// collectives behind it have the stall timeout.
  template <class M>
  Future<Buffer> request(M message) const {
    announce_step();
    Future<Buffer> reply = actor.request(std::move(message), Duration::max());
    await_launches();
    if (!options.overlap) rank_context.wait_on_stream(reply);
    return reply;
  }

  /// Sends a request and waits for the reply. Most replies are ready at once, so where the loop can
  /// run inline this costs no change of threads.
  template <class M>
  typename M::Reply request_and_wait(M message, std::optional<FaultPoint> point = {}) const {
    const InlineProgress inline_progress(rank_context.runtime().scope().loop());
    announce_step();
    const auto future = actor.request(std::move(message), Duration::max());
    await_launches();
    if (point) reach(*point);
    typename M::Reply reply = rank_context.wait(future);
    rank_context.runtime().device().wait(rank_context.current_stream(), event_of(reply));
    return reply;
  }

  /// As RankContext::await_launches, and for the calls of a user's strategy too.
  void await_launches() const;
  /// Fires the faults that are due at that point of the step in progress.
  FaultEffects reach(FaultPoint point) const { return rank_context.runtime().reach(point, step()); }
  TimePoint now() const { return rank_context.runtime().now(); }

  /// Orders the caller's stream after the one on which the engine last worked. A program may change
  /// streams, and autograd runs each parameter's hook on the stream that the engine was made on.
  void wait_for_last_stream() const;

  /// Blocks until the device has done all that the caller's stream has been given.
  void synchronize() const;

  at::TensorOptions on_device(at::ScalarType type) const {
    return at::TensorOptions(type).device(rank_context.device());
  }

  /// An uninitialised tensor where the optimizer works: on the device, or with offload in pinned
  /// host memory, which lets transfers run beside the host.
  at::Tensor make_optimizer_tensor(std::int64_t count, at::ScalarType type) const;

  /// Whether a data replica is more than one rank.
  bool splits_model() const { return mesh.data.size() < everyone.size(); }
  /// Whether a rank's backward pass carries the gradients of other data ranks' losses.
  bool shares_microbatches() const {
    return options.planned && options.planned->expert * options.planned->context > 1;
  }

  const World everyone;
  RankContext& rank_context;
  const EngineOptions options;
  const Mesh mesh;
  const DataGroups data_groups;
  ParameterTable table;
  /// Empty until the table is complete.
  ActorRef<ShardingActor> actor;
  /// The number of the step in progress.
  std::function<std::int64_t()> step = [] { return 0; };

 private:
  void announce_step() const;
  static const Ready& event_of(const Buffer& reply) { return reply.ready; }
  static const Ready& event_of(const Gathered& reply) { return reply.memory.ready; }

  mutable std::int64_t announced_step_ = 0;
  mutable Stream last_stream_ = rank_context.current_stream();
};

}  // namespace stretto::detail::inline strategies
