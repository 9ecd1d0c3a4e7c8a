#include "stretto/strategies/sharding/direct_reductions.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "stretto/strategies/sharding/narrow_wire.hpp"
#include "stretto/tensors/tensor_buffer.hpp"

namespace stretto::detail::inline strategies {
namespace {

/// A transfer has this many further units' backward to end in.
constexpr int most_age = 2;

/// One member's share of the values, in whole blocks.
at::Tensor part_of(const at::Tensor& values, int member, std::size_t members) {
  const Range blocks =
      TensorPlace{member, static_cast<int>(members)}.share_of(values.numel() / wire_block);
  return values.narrow(0, blocks.begin * wire_block, blocks.count * wire_block);
}

ExchangeParts empty_exchange(const std::string& label, const std::vector<Rank>& members,
                             const at::Tensor& on_device) {
  const Buffer nothing = as_buffer(on_device).slice(0, 0);
  return {label, members, {members.size(), nothing}, {members.size(), nothing}};
}

}  // namespace

void DirectReductions::start(const FlatParameter& flat, const at::Tensor& whole,
                             const at::Tensor& sum, bool crosses, std::function<void()> done) {
  const DataGroups& groups = *flat.groups;
  Reduction& reduction = open_.emplace_back(
      Reduction{flat.label, groups, sum, crosses && groups.replicas.size() > 1, std::move(done)});
  if (groups.sums_in_order) {
    launch_in_order(reduction, whole);
  } else {
    sum.copy_(whole.narrow(0, groups.shard * sum.numel(), sum.numel()));
    groups.shards() > 1 ? launch_narrowly(reduction, Stage::in_group, whole)
                        : launch_narrowly(reduction, Stage::to_owner, sum);
  }
  open_.remove_if([&](Reduction& each) {
    return (each.age++ >= most_age || !each.transfer) && !advance(each);
  });
}

// The others advance too, so that the link stays busy.
void DirectReductions::finish(const std::string& label) {
  while (std::ranges::count(open_, label, &Reduction::label) > 0) {
    open_.remove_if([&](Reduction& each) { return !advance(each); });
  }
}

void DirectReductions::launch_narrowly(Reduction& reduction, Stage stage,
                                       const at::Tensor& values) const {
  const DataGroups& groups = reduction.groups;
  const bool is_in_group = stage == Stage::in_group;
  const std::vector<Rank>& members = is_in_group ? groups.shard_group : groups.replicas;
  const int self = is_in_group ? groups.shard : groups.replica();
  const auto room_for = [&](const at::Tensor& part) {
    return at::empty({packed_bytes(groups.wire, part.numel())}, context_.on_device(at::kByte));
  };
  const auto packed = [&](const at::Tensor& part) {
    const at::Tensor bytes = room_for(part);
    pack(groups.wire, part, bytes);
    return bytes;
  };

  const at::Tensor own = is_in_group ? reduction.sum : part_of(values, self, members.size());
  const bool spreads = stage == Stage::from_owner;
  const at::Tensor result = spreads ? packed(own) : at::Tensor();
  // The owner takes the rounded sum too, so that all replicas have the same bits.
  if (spreads) unpack(groups.wire, result, own, /*overwrites=*/true);

  RankContext& rank_context = context_.rank_context;
  ExchangeParts request = empty_exchange(reduction.label, members, own);
  for (int member = 0; member < std::ssize(members); ++member) {
    if (member == self) continue;
    const at::Tensor part = part_of(values, member, members.size());
    const at::Tensor target = spreads ? part : own;
    const at::Tensor arrival = reduction.arrivals.emplace_back(room_for(target), target).first;
    request.sends[member] = rank_context.to_buffer(spreads ? result : packed(part));
    request.receives[member] = rank_context.to_buffer(arrival);
  }
  reduction.stage = stage;
  reduction.transfer = context_.request(std::move(request));
}

// Each replica owns a part of its shard.
void DirectReductions::launch_in_order(Reduction& reduction, const at::Tensor& whole) const {
  const DataGroups& groups = reduction.groups;
  const at::Tensor shards = whole.view({groups.shards(), -1});
  const at::Tensor own = part_of(reduction.sum, groups.replica(), groups.replicas.size());
  ExchangeParts request = empty_exchange(reduction.label, groups.everyone, own);
  for (int member = 0; member < groups.size(); ++member) {
    at::Tensor part =
        part_of(shards[member % groups.shards()], member / groups.shards(), groups.replicas.size());
    if (member != groups.index) {
      request.sends[member] = context_.rank_context.to_buffer(part);
      part = at::empty_like(own);
      request.receives[member] = context_.rank_context.to_buffer(part);
    }
    reduction.arrivals.emplace_back(part, own);
  }
  reduction.stage = Stage::in_order;
  if (groups.size() > 1) reduction.transfer = context_.request(std::move(request));
}

void DirectReductions::spread_exactly(Reduction& reduction) const {
  const DataGroups& groups = reduction.groups;
  const auto buffer_of = [&](int replica) {
    return context_.rank_context.to_buffer(part_of(reduction.sum, replica, groups.replicas.size()));
  };
  ExchangeParts request = empty_exchange(reduction.label, groups.replicas, reduction.sum);
  for (int replica = 0; replica < std::ssize(groups.replicas); ++replica) {
    if (replica == groups.replica()) continue;
    request.sends[replica] = buffer_of(groups.replica());
    request.receives[replica] = buffer_of(replica);
  }
  reduction.stage = Stage::from_owner;
  reduction.transfer = context_.request(std::move(request));
}

bool DirectReductions::advance(Reduction& reduction) const {
  if (reduction.transfer) context_.rank_context.wait_on_stream(*reduction.transfer);
  const Stage stage = reduction.stage;
  for (const auto& [arrived, values] : std::exchange(reduction.arrivals, {})) {
    if (stage == Stage::in_order) {
      values.add_(arrived);
    } else {
      unpack(reduction.groups.wire, arrived, values, /*overwrites=*/stage == Stage::from_owner);
    }
  }
  if (stage == Stage::from_owner || !reduction.crosses) {
    reduction.done();
    return false;
  }
  reduction.age = 1;
  if (stage == Stage::in_order) {
    spread_exactly(reduction);
  } else {
    launch_narrowly(reduction, stage == Stage::in_group ? Stage::to_owner : Stage::from_owner,
                    reduction.sum);
  }
  return true;
}

}  // namespace stretto::detail::inline strategies
