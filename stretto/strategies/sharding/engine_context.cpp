#include "stretto/strategies/sharding/engine_context.hpp"

#include <ATen/ATen.h>

#include "stretto/strategies/mesh/partition.hpp"
#include "stretto/tensors/staging.hpp"

namespace stretto::detail::inline strategies {
namespace {

Mesh make_mesh(const World& world, const EngineOptions& options) {
  WorldAccess::rank_context(world)->runtime().expect_common_fate(WorldAccess::members(world));
  if (options.strategy && options.wire != Wire::fp32) {
    throw UsageError("a strategy decides how gradients travel, so it cannot go with a narrow wire");
  }
  const bool shares = options.planned && options.planned->expert * options.planned->context > 1;
  if (options.reproducible && (options.strategy || options.wire != Wire::fp32 || shares)) {
    throw UsageError(
        "reproducible sums cannot go with a strategy, a narrow wire, or expert or context ranks");
  }
  if (options.repeat_every < 0) throw UsageError("repeat_every must be 0 or more");
  const int tensor = options.tensor.ranks;
  const int data = count_data_ranks(world.size(), options.pipeline.ranks, tensor);
  std::vector<int> hosts(world.size());
  if (tensor > 1) {
    const int own = WorldAccess::rank_context(world)->runtime().position().host;
    const at::Tensor all = world.all_gather(at::tensor(own));
    std::copy_n(all.const_data_ptr<int>(), hosts.size(), hosts.begin());
  }
  const std::vector<Rank> order = arrange(hosts, tensor);
  const auto place = static_cast<int>(std::ranges::find(order, world.rank()) - order.begin());
  auto line = [&](int stride, int length) {
    const int first = place - (place / stride % length * stride);
    std::vector<Rank> ranks(length);
    for (int index = 0; index < length; ++index) ranks[index] = order[first + (index * stride)];
    return world.subset(ranks);
  };
  return {line(tensor, data), line(tensor * data, options.pipeline.ranks),
          WorldAccess::in_lane(line(1, tensor), Lane::tensor)};
}

// Tensor ranks must draw the same masks on activations that they all have. Python sees to that by
// itself, since a seed rules out a program's own activation checkpointing.
EngineOptions seeded_if_needed(EngineOptions options) {
  const bool needs_seed = options.tensor.ranks > 1 || options.reproducible;
  if (needs_seed && !options.seed && !options.planned) options.seed = 0;
  return options;
}

}  // namespace

EngineContext::EngineContext(const World& world, const EngineOptions& options)
    : everyone(WorldAccess::in_programs_order(world)),
      rank_context(*WorldAccess::rank_context(world)),
      options(seeded_if_needed(options)),
      mesh(make_mesh(everyone, options)),
      data_groups(WorldAccess::members(mesh.data), mesh.data.rank(), options),
      table(data_groups, {mesh.tensor.rank(), mesh.tensor.size()}, this->options) {}

void EngineContext::announce_step() const {
  if (options.strategy && std::exchange(announced_step_, step()) != step()) {
    actor.send(BeginStep{step()});
  }
}

void EngineContext::await_launches() const {
  if (options.strategy && !rank_context.device().is_cpu()) {
    rank_context.wait(actor.request(AwaitCalls{}, Duration::max()));
  }
  rank_context.await_launches();
}

void EngineContext::wait_for_last_stream() const {
  const Stream current = rank_context.current_stream();
  const Stream last = std::exchange(last_stream_, current);
  if (last.handle == current.handle) return;
  Device& device = rank_context.runtime().device();
  device.wait(current, device.record(last));
}

at::Tensor EngineContext::make_optimizer_tensor(std::int64_t count, at::ScalarType type) const {
  return options.offload ? pinned_tensor(rank_context, count, type)
                         : at::empty({count}, on_device(type));
}

void EngineContext::synchronize() const {
  if (rank_context.device().is_cpu()) return;
  // Reading anything waits for the stream, and reports a failure that came meanwhile.
  download(rank_context, at::zeros({}, on_device(at::kByte)));
}

}  // namespace stretto::detail::inline strategies
