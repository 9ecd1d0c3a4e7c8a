#include "stretto/strategies/sharding/gradients.hpp"

#include <algorithm>
#include <cmath>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "stretto/tensors/staging.hpp"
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
      settled_(context.table.parameters.size()),
      direct_(context) {
  for (Index index = 0; index < flats_.size(); ++index) {
    const FlatParameter& flat = context.table.flats[index];
    if (!flat.trainable || flat.groups->shards_gradients || flat.groups->sums_in_order) continue;
    State& state = flats_[index];
    state.whole = at::empty({flat.count}, context.on_device(flat.master_type));
    if (place_of(index) == Place::around_sum && !context.options.offload) {
      state.sum = flat.shard.of(state.whole);
    }
  }
}

Gradients::Place Gradients::place_of(Index flat) const {
  if (groups_of(flat).sums_in_order) return Place::passing;
  const bool is_exact = groups_of(flat).wire == Wire::fp32;
  if (!groups_of(flat).shards_gradients)
    return is_exact && !context_.options.strategy ? Place::around_sum : Place::apart;
  if (flats_[flat].timing.defers) return Place::apart;
  return is_exact ? Place::borrowed : Place::passing;
}

bool Gradients::keeps_sums(const DataGroups& groups) const {
  return !groups.shards_gradients || context_.options.offload;
}

bool Gradients::owes_sum(Index flat) const {
  return !flats_[flat].has_crossed || groups_of(flat).is_first_replica;
}

// Two buffers are enough to fill one while the other is reduced.
PoolSizes Gradients::pool_sizes() const {
  PoolSizes sizes;
  for (Index index = 0; index < flats_.size(); ++index) {
    const FlatParameter& flat = context_.table.flats[index];
    if (!flat.trainable || place_of(index) != Place::borrowed) continue;
    auto& [bytes, depth] = sizes[static_cast<std::size_t>(pool_of(flat))];
    bytes = std::max<std::size_t>(bytes, flat.count * c10::elementSize(flat.master_type));
    depth = std::min<std::size_t>(depth + 1, 2);
  }
  return sizes;
}

void Gradients::set_timing(Index flat, Timing timing) {
  State& state = flats_[flat];
  timing.defers &= groups_of(flat).shards_gradients && !groups_of(flat).sums_in_order;
  if (state.timing.defers && !timing.defers) state.whole.reset();
  state.timing = timing;
}

void Gradients::begin_gradient() {
  if (!std::exchange(is_clear_, false)) return;
  settled_.drop_spent();
  // Without expert ranks, these are the groups of every flat.
  if (keeps_sums(context_.table.expert_groups)) settled_.move_out();
}

void Gradients::open(Index index) {
  State& state = flats_[index];
  if (std::exchange(state.is_open, true)) return;
  begin_gradient();
  const FlatParameter& flat = context_.table.flats[index];
  const auto options = context_.on_device(flat.master_type);
  const Place place = place_of(index);
  if (place == Place::borrowed) {
    state.borrowed = context_.request_and_wait(BorrowBuffer{pool_of(flat)});
    state.whole = as_tensor(state.borrowed, options);
  } else if (place == Place::passing) {
    state.whole = at::empty({flat.count}, options);
  } else if (!state.whole.defined()) {
    // It takes the memory that the sharding actor's buffers have left.
    Device& device = context_.rank_context.runtime().device();
    state.whole = as_tensor(device.allocate(flat.count * options.dtype().itemsize()), options);
  } else if (state.reduction) {
    context_.rank_context.wait_on_stream(*state.reduction);
  }
  const bool holds_sum = place == Place::around_sum && state.has_sum;
  if (holds_sum) {
    const Range kept = owes_sum(index) ? flat.shard : Range{};
    zero(state.whole, 0, kept.begin);
    zero(state.whole, kept.end(), flat.count);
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

void Gradients::end_pass(Index index) {
  State& state = flats_[index];
  const bool is_last = ++state.passes == state.timing.passes;
  state.is_waiting = true;
  if (is_last || !state.timing.defers) {
    const DataGroups& groups = groups_of(index);
    const bool may_wait = groups.sums_in_order ? groups.replicas.size() > 1 : groups.is_hybrid();
    reduce(index, is_last || !may_wait || static_cast<bool>(context_.options.strategy));
  }
}

void Gradients::flush() {
  for (Index index = 0; index < flats_.size(); ++index) {
    State& state = flats_[index];
    if (state.is_waiting) reduce(index);
    if (state.passes > 0) state.timing.passes = state.passes;
  }
}

void Gradients::inspect(const Inspection& inspection) {
  inspection_ = inspection;
  digest_ = inspection.digests ? at::zeros({}, context_.on_device(at::kLong)) : at::Tensor();
}

std::uint64_t Gradients::digest() const {
  context_.wait_for_last_stream();
  return static_cast<std::uint64_t>(download(context_.rank_context, digest_).item<std::int64_t>());
}

// The digest is a sum of 64-bit words that wraps around, with an odd weight for each flat.
void Gradients::close(Index index) {
  open(index);
  zero_unwritten(index);
  const at::Tensor& whole = flats_[index].whole;
  if (const std::optional<std::uint64_t> flip = inspection_.flip; flip && whole.numel() > 0) {
    const auto& flats = context_.table.flats;
    const auto is_filled = [](const FlatParameter& each) {
      return each.trainable && each.count > 0;
    };
    const std::uint64_t place = std::ranges::count_if(std::span(flats).first(index), is_filled);
    const std::uint64_t bit = (*flip >> 16) % (8 * whole.nbytes());
    if (*flip % std::ranges::count_if(flats, is_filled) == place)
      whole.view(at::kByte)[static_cast<std::int64_t>(bit / 8)].bitwise_xor_(1 << (bit % 8));
  }
  if (inspection_.digests && whole.numel() > 0)
    digest_.add_(whole.view(at::kLong).sum(), static_cast<std::int64_t>((2 * index) + 1));
}

void Gradients::set_aside(Index index, bool holds) {
  close(index);
  State& state = flats_[index];
  if (holds) held_.back()[index] = state.whole;
  state.whole.reset();
  state.is_open = false;
}

// In the order in which a backward pass reduces them.
void Gradients::reduce_held(const std::vector<int>& holders, bool is_last) {
  begin_gradient();
  const bool is_holder = std::ranges::count(holders, context_.data_groups.index) > 0;
  for (Index index = flats_.size(); index-- > 0;) {
    const FlatParameter& flat = context_.table.flats[index];
    if (!flat.trainable) continue;
    at::Tensor& whole = flats_[index].whole;
    if (is_holder) whole = std::exchange(held_.front()[index], {});
    if (is_holder && !whole.defined())
      whole = at::zeros({flat.count}, context_.on_device(flat.master_type));
    start_sum(index, is_last || flat.groups->replicas.size() == 1, holders);
  }
  if (is_holder) held_.pop_front();
}

void Gradients::reduce(Index index, bool crosses) {
  close(index);
  start_sum(index, crosses, {});
}

void Gradients::start_sum(Index index, bool crosses, const std::vector<int>& senders) {
  const FlatParameter& flat = context_.table.flats[index];
  State& state = flats_[index];
  const Place place = place_of(index);
  if (place != Place::around_sum && await_reduction(index) && owes_sum(index) &&
      !context_.options.strategy && !flat.groups->sums_in_order) {
    flat.shard.of(state.whole).add_(state.sum.to(state.whole.device(), /*non_blocking=*/true));
  }
  if (!state.sum.defined())
    state.sum = context_.make_optimizer_tensor(flat.shard.count, flat.master_type);
  if (context_.options.strategy) {
    send_to_strategy(index);
  } else {
    flat.groups->reduces_directly() ? send_directly(index, crosses, senders)
                                    : send_exactly(index, crosses);
  }
  if (place == Place::borrowed || place == Place::passing) state.whole.reset();
  state.is_open = false;
  state.has_sum = true;
  state.has_crossed = crosses;
  state.is_waiting = !crosses;
  state.is_in_transit = context_.options.offload;
  context_.reach(FaultPoint::reduction);
}

void Gradients::send(Index index, const Buffer& shard, bool crosses,
                     std::optional<Buffer> host_copy) {
  const FlatParameter& flat = context_.table.flats[index];
  State& state = flats_[index];
  const auto pool =
      place_of(index) == Place::borrowed ? std::optional(pool_of(flat)) : std::nullopt;
  Buffer whole = pool ? std::exchange(state.borrowed, {}) : as_buffer(state.whole);
  whole.ready = shard.ready;
  state.reduction =
      context_.request(ReduceGradient{{index, flat.label, flat.groups->shard_group, shard, whole},
                                      crosses ? flat.groups->replicas : std::vector<Rank>(),
                                      dtype_of(flat.master_type),
                                      pool,
                                      std::move(host_copy)});
}

void Gradients::send_exactly(Index index, bool crosses) {
  const State& state = flats_[index];
  RankContext& rank_context = context_.rank_context;
  if (!context_.options.offload) return send(index, rank_context.to_buffer(state.sum), crosses, {});
  send(index, rank_context.to_buffer(context_.table.flats[index].shard.of(state.whole)), crosses,
       as_buffer(state.sum));
}

void Gradients::send_to_strategy(Index index) {
  State& state = flats_[index];
  state.addend = at::zeros(state.sum.sizes(), state.whole.options());
  state.is_first_addend = !state.has_sum;
  send(index, context_.rank_context.to_buffer(state.addend), /*crosses=*/true, {});
}

void Gradients::send_directly(Index index, bool crosses, const std::vector<int>& senders) {
  const FlatParameter& flat = context_.table.flats[index];
  const State& state = flats_[index];
  const at::Tensor on_device =
      state.sum.device() == context_.rank_context.device()
          ? state.sum
          : at::empty({flat.shard.count}, context_.on_device(flat.master_type));
  if (flat.groups->sums_in_order && state.has_sum)
    on_device.copy_(state.sum, /*non_blocking=*/true);
  direct_.start(flat, state.whole, on_device, {crosses, !state.has_sum, senders},
                [on_device, sum = state.sum] { sum.copy_(on_device, /*non_blocking=*/true); });
}

bool Gradients::await_reduction(Index flat) {
  State& state = flats_[flat];
  if (state.reduction) context_.rank_context.wait_on_stream(*state.reduction);
  if (const at::Tensor addend = std::exchange(state.addend, {}); addend.defined()) {
    state.is_first_addend ? state.sum.copy_(addend) : state.sum.add_(addend.to(state.sum.device()));
  }
  if (state.has_sum) direct_.finish(context_.table.flats[flat].label);
  return state.has_sum;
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
    State& state = flats_[flat];
    // The next forward's activations can use the sum's memory, and give it back unit by unit.
    state = {.timing = state.timing,
             .whole = place_of(flat) == Place::passing ? at::Tensor() : state.whole,
             .sum = keeps_sums(groups_of(flat)) ? state.sum : at::Tensor()};
  }
  held_.clear();
  is_clear_ = true;
  used_.assign(used_.size(), false);
}

}  // namespace stretto::detail::inline strategies
