// What all parts of one engine share.
#pragma once

#include "stretto/runtime/attendance.hpp"
#include "stretto/strategies/mesh.hpp"
#include "stretto/strategies/parameter_table.hpp"
#include "stretto/strategies/sharding_actor.hpp"
#include "stretto/tensors/site.hpp"

namespace stretto::detail {

struct Context {
  Context(const World& world, const EngineOptions& options);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  /// Asks the sharding actor. The request needs no deadline of its own, because the collectives
  /// behind it have the stall timeout.
  template <class M>
  Future<Buffer> ask(M request) const {
    Future<Buffer> reply = actor.request(std::move(request), Duration::max());
    if (!options.overlap) site.receive(reply);
    return reply;
  }

  /// Asks, and waits. Most answers are there already, and so cost no change of threads.
  template <class M>
  Buffer fetch(M request) const {
    const Attendance attendance(site.node().scope().loop());
    return site.receive(actor.request(std::move(request), Duration::max()));
  }

  /// Blocks until the device has done all that the caller's stream has been given.
  void drain() const;

  at::TensorOptions on_device(at::ScalarType type) const {
    return at::TensorOptions(type).device(site.device());
  }

  /// Where the optimizer works. Pinned memory lets transfers run beside the host.
  at::TensorOptions at_home(at::ScalarType type) const {
    if (!options.offload) return on_device(type);
    return at::TensorOptions(type).pinned_memory(!site.device().is_cpu());
  }

  /// Whether a data replica is more than one rank.
  bool splits_model() const { return mesh.data.size() < everyone.size(); }

  const World everyone;
  Site& site;
  const EngineOptions options;
  const Mesh mesh;
  /// Of the data ranks.
  const Layout layout;
  ParameterTable table;
  /// Empty until the table is complete.
  ActorRef<ShardingActor> actor;
};

}  // namespace stretto::detail
