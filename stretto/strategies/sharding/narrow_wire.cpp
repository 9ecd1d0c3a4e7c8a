#include "stretto/strategies/sharding/narrow_wire.hpp"

#include <limits>

#include <ATen/ATen.h>

#include "stretto/tensors/tensor_buffer.hpp"

namespace stretto::detail::inline strategies {
namespace {

constexpr double most_levels = 127;
/// A transfer has this many further units' backward to end in.
constexpr int most_age = 2;

/// Calls `convert(values, levels, scales)` on matrices with a row for each block. A CPU takes as
/// many at a time as stay in its cache from one operator to the next.
template <class Convert>
void for_each_run(const at::Tensor& values, const at::Tensor& packed, Convert convert) {
  const std::int64_t count = values.numel();
  const at::Tensor blocks = values.view({-1, wire_block});
  const at::Tensor levels = packed.narrow(0, 0, count).view(at::kChar).view({-1, wire_block});
  const at::Tensor scales = packed.slice(0, count).view(at::kFloat).unsqueeze(1);
  const std::int64_t length = values.is_cpu() ? 1 << 10 : 1 << 19;
  for (std::int64_t first = 0; first < blocks.size(0); first += length) {
    const Range run{first, std::min(length, blocks.size(0) - first)};
    convert(run.of(blocks), run.of(levels), run.of(scales));
  }
}

}  // namespace

std::int64_t packed_bytes(Wire wire, std::int64_t count) {
  return count / wire_block * static_cast<std::int64_t>(wire_block * wire_bytes(wire, 4));
}

void pack(Wire wire, const at::Tensor& values, const at::Tensor& packed) {
  if (values.numel() == 0) return;
  if (wire == Wire::bf16) return void(packed.view(at::kBFloat16).copy_(values));
  for_each_run(values, packed, [](const auto& blocks, const auto& levels, const auto& scales) {
    const at::Tensor exact = blocks.to(at::kFloat);
    at::Tensor work = exact.abs();
    // amax passes a NaN on. The least scale keeps a block of zeros from being divided by 0.
    scales.copy_(
        work.amax(1, true).div_(most_levels).clamp_min_(std::numeric_limits<float>::min()));
    levels.copy_(at::div_out(work, exact, scales).round_());
  });
}

void unpack(Wire wire, const at::Tensor& packed, const at::Tensor& values, bool overwrites) {
  if (values.numel() == 0) return;
  if (wire == Wire::bf16) {
    const at::Tensor narrow = packed.view(at::kBFloat16);
    return void(overwrites ? values.copy_(narrow) : values.add_(narrow));
  }
  for_each_run(values, packed, [=](const auto& blocks, const auto& levels, const auto& scales) {
    overwrites ? blocks.copy_(levels).mul_(scales)
               : blocks.addcmul_(levels.to(blocks.scalar_type()), scales);
  });
}

void NarrowReductions::start(const FlatParameter& flat, const at::Tensor& whole,
                             const at::Tensor& sum, bool crosses, std::function<void()> done) {
  const DataGroups& groups = *flat.groups;
  Reduction& reduction = open_.emplace_back(
      Reduction{flat.label, groups, sum, crosses && groups.replicas.size() > 1, std::move(done)});
  sum.copy_(whole.narrow(0, groups.shard * sum.numel(), sum.numel()));
  groups.shards() > 1 ? launch(reduction, Stage::in_group, whole)
                      : launch(reduction, Stage::to_owner, sum);
  open_.remove_if([&](Reduction& each) { return each.age++ >= most_age && !advance(each); });
}

// The others advance too, so that the link stays busy.
void NarrowReductions::finish(const std::string& label) {
  while (std::ranges::count(open_, label, &Reduction::label) > 0) {
    open_.remove_if([&](Reduction& each) { return !advance(each); });
  }
}

void NarrowReductions::launch(Reduction& reduction, Stage stage, const at::Tensor& values) const {
  const DataGroups& groups = reduction.groups;
  const bool is_in_group = stage == Stage::in_group;
  const std::vector<Rank>& members = is_in_group ? groups.shard_group : groups.replicas;
  const int size = static_cast<int>(members.size());
  const int self = is_in_group ? groups.shard : groups.index / groups.shards();
  const auto part_of = [&](int member) {
    const Range blocks = TensorPlace{member, size}.share_of(values.numel() / wire_block);
    return values.narrow(0, blocks.begin * wire_block, blocks.count * wire_block);
  };
  const auto room_for = [&](const at::Tensor& part) {
    return at::empty({packed_bytes(groups.wire, part.numel())}, context_.on_device(at::kByte));
  };
  const auto packed = [&](const at::Tensor& part) {
    const at::Tensor bytes = room_for(part);
    pack(groups.wire, part, bytes);
    return bytes;
  };

  const at::Tensor own = is_in_group ? reduction.sum : part_of(self);
  const bool spreads = stage == Stage::from_owner;
  const at::Tensor result = spreads ? packed(own) : at::Tensor();
  // The owner takes the rounded sum too, so that all replicas have the same bits.
  if (spreads) unpack(groups.wire, result, own, /*overwrites=*/true);
  RankContext& rank_context = context_.rank_context;
  const Buffer nothing = as_buffer(own).slice(0, 0);
  ExchangeParts request{
      reduction.label, members, {members.size(), nothing}, {members.size(), nothing}};
  for (int member = 0; member < size; ++member) {
    if (member == self) continue;
    const at::Tensor target = spreads ? part_of(member) : own;
    const at::Tensor arrival = reduction.arrivals.emplace_back(room_for(target), target).first;
    request.sends[member] = rank_context.to_buffer(spreads ? result : packed(part_of(member)));
    request.receives[member] = rank_context.to_buffer(arrival);
  }
  reduction.stage = stage;
  reduction.transfer = context_.request(std::move(request));
}

bool NarrowReductions::advance(Reduction& reduction) const {
  context_.rank_context.wait_on_stream(reduction.transfer.value());
  const bool has_spread = reduction.stage == Stage::from_owner;
  for (const auto& [packed, values] : std::exchange(reduction.arrivals, {})) {
    unpack(reduction.groups.wire, packed, values, has_spread);
  }
  if (has_spread || !reduction.crosses) {
    reduction.done();
    return false;
  }
  reduction.age = 1;
  launch(reduction, reduction.stage == Stage::in_group ? Stage::to_owner : Stage::from_owner,
         reduction.sum);
  return true;
}

}  // namespace stretto::detail::inline strategies
