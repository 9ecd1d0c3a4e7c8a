#include "stretto/strategies/sharding/gradients.hpp"

#include <cmath>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "stretto/tensors/tensor_buffer.hpp"

namespace stretto::detail::inline strategies {
namespace {

GradientPool pool_of(const FlatParameter& flat) {
  return flat.unit == root_unit ? GradientPool::root : GradientPool::units;
}

void zero(const at::Tensor& flat, std::int64_t begin, std::int64_t end) {
  if (begin < end) flat.narrow(0, begin, end - begin).zero_();
}

}  // namespace

Gradients::Gradients(const EngineContext& context)
    : context_(context),
      flats_(context.table.flats.size()),
      used_(context.table.parameters.size()),
      written_(context.table.parameters.size()),
      settled_(context.table.parameters.size()) {
  for (Index index = 0; index < flats_.size(); ++index) {
    const FlatParameter& flat = context.table.flats[index];
    if (!flat.trainable) continue;
    State& state = flats_[index];
    if (!context.data_groups.shards_gradients) {
      state.whole = at::empty({flat.count}, context.on_device(flat.master_type));
      if (!context.options.offload) state.sum = flat.shard.of(state.whole);
    }
  }
}

// Two buffers are enough to fill one while the other is reduced.
std::array<ShardingPlan::PoolSize, 2> Gradients::pool_sizes() const {
  std::array<ShardingPlan::PoolSize, 2> sizes;
  for (const FlatParameter& flat : context_.table.flats) {
    if (!flat.trainable || !context_.data_groups.shards_gradients) continue;
    auto& [bytes, depth] = sizes[static_cast<std::size_t>(pool_of(flat))];
    bytes = std::max<std::size_t>(bytes, flat.count * c10::elementSize(flat.master_type));
    depth = std::min<std::size_t>(depth + 1, 2);
  }
  return sizes;
}

void Gradients::open(Index index) {
  State& state = flats_[index];
  if (std::exchange(state.is_open, true)) return;
  if (std::exchange(is_clear_, false)) {
    settled_.drop_spent();
    if (!context_.data_groups.shards_gradients || context_.options.offload) settled_.move_out();
  }
  const FlatParameter& flat = context_.table.flats[index];
  bool holds_sum = false;
  if (context_.data_groups.shards_gradients) {
    state.borrowed = context_.request_and_wait(BorrowBuffer{pool_of(flat)});
    state.whole = as_tensor(state.borrowed, context_.on_device(flat.master_type));
  } else if (await_reduction(index)) {
    const Range kept = context_.data_groups.is_first_replica ? flat.shard : Range{};
    zero(state.whole, 0, kept.begin);
    zero(state.whole, kept.end(), flat.count);
    holds_sum = true;
  }
  for (const Index parameter : flat.parameters) written_[parameter] = holds_sum;
}

void Gradients::add(Index index, const GradientWriter& write) {
  const Parameter& parameter = context_.table.parameters[index];
  open(parameter.flat);
  const bool overwrites = !written_[index];
  written_[index] = used_[index] = true;
  write(parameter.range.of(flats_[parameter.flat].whole).view(parameter.shape), overwrites);
}

void Gradients::add(Index index, const at::Tensor& gradient) {
  add(index, [value = gradient.detach()](const at::Tensor& sum, bool overwrites) {
    if (!overwrites) {
      sum.add_(value);
    } else if (value.is_sparse()) {
      sum.zero_().add_(value);
    } else {
      sum.copy_(value);
    }
  });
}

void Gradients::inject_nan() {
  for (Index index = 0; index < context_.table.parameters.size(); ++index) {
    const Parameter& parameter = context_.table.parameters[index];
    const FlatParameter& flat = context_.table.flats[parameter.flat];
    if (!flat.trainable || parameter.range.count == 0) continue;
    return add(index, at::full({}, NAN, context_.on_device(flat.master_type)));
  }
}

void Gradients::zero_unwritten(Index index) {
  const FlatParameter& flat = context_.table.flats[index];
  std::int64_t begin = 0;
  for (const Index parameter : flat.parameters) {
    if (!written_[parameter]) continue;
    const Range& range = context_.table.parameters[parameter].range;
    zero(flats_[index].whole, begin, range.begin);
    begin = range.end();
  }
  zero(flats_[index].whole, begin, flat.count);
}

void Gradients::reduce(Index index) {
  open(index);
  zero_unwritten(index);
  const FlatParameter& flat = context_.table.flats[index];
  State& state = flats_[index];
  std::optional<GradientPool> pool;
  if (context_.data_groups.shards_gradients) {
    pool = pool_of(flat);
    if (await_reduction(index) && context_.data_groups.is_first_replica) {
      flat.shard.of(state.whole).add_(state.sum.to(state.whole.device(), /*non_blocking=*/true));
    }
  }

  if (!state.sum.defined())
    state.sum = context_.make_optimizer_tensor(flat.shard.count, flat.master_type);
  const bool offloads = context_.options.offload;
  const Buffer shard =
      context_.rank_context.to_buffer(offloads ? flat.shard.of(state.whole) : state.sum);
  Buffer whole = pool ? std::exchange(state.borrowed, {}) : as_buffer(state.whole);
  whole.ready = shard.ready;
  if (pool) state.whole.reset();
  state.is_open = false;
  state.is_in_transit = offloads;
  state.reduction = context_.request(
      ReduceGradient{flat.label, whole, shard, dtype_of(flat.master_type), pool,
                     offloads ? std::optional(as_buffer(state.sum)) : std::nullopt});
}

bool Gradients::await_reduction(Index flat) {
  const std::optional<Future<Buffer>>& reduction = flats_[flat].reduction;
  if (reduction) context_.rank_context.wait_on_stream(*reduction);
  return reduction.has_value();
}

at::Tensor Gradients::sum(Index flat) {
  if (!flats_[flat].is_in_transit) return await_reduction(flat) ? flats_[flat].sum : at::Tensor();
  // The host waits once, for all.
  for (Index each = 0; each < flats_.size(); ++each) {
    if (std::exchange(flats_[each].is_in_transit, false)) await_reduction(each);
  }
  context_.synchronize();
  return flats_[flat].sum;
}

void Gradients::clear() {
  for (Index flat = 0; flat < flats_.size(); ++flat) {
    await_reduction(flat);  // The next step must not write where a reduction still does.
    flats_[flat].is_in_transit = false;
    // The next forward's activations can use its memory, and give it back unit by unit.
    if (context_.data_groups.shards_gradients && !context_.options.offload)
      flats_[flat].sum.reset();
    flats_[flat].reduction.reset();
    flats_[flat].is_open = false;
  }
  is_clear_ = true;
  used_.assign(used_.size(), false);
}

}  // namespace stretto::detail::inline strategies
