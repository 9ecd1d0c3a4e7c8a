#include "stretto/strategies/sharding/direct_reductions.hpp"

#include <algorithm>
#include <array>

#include <ATen/Parallel.h>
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

// On a CPU it goes block by block, so that the sum passes through the cache only once.
void add_in_order(const std::vector<std::pair<at::Tensor, at::Tensor>>& arrivals, bool is_first) {
  const at::Tensor& sum = arrivals.front().second;
  if (!sum.is_cpu() || sum.scalar_type() != at::kFloat) {
    if (is_first) sum.zero_();
    for (const auto& [arrived, same] : arrivals) sum.add_(arrived);
    return;
  }
  constexpr std::int64_t grain = 1 << 15;
  auto* const all = sum.data_ptr<float>();
  std::vector<const float*> parts;
  parts.reserve(arrivals.size());
  for (const auto& [arrived, same] : arrivals) parts.push_back(arrived.const_data_ptr<float>());
  at::parallel_for(0, sum.numel() / wire_block, grain / wire_block, [&](auto first, auto last) {
    for (std::int64_t at = first * wire_block; at < last * wire_block; at += wire_block) {
      std::array<float, wire_block> block{};
      if (!is_first) std::copy_n(all + at, wire_block, block.begin());
      for (const float* part : parts) {
        for (std::int64_t each = 0; each < wire_block; ++each) block[each] += part[at + each];
      }
      std::ranges::copy(block, all + at);
    }
  });
}

ExchangeParts empty_exchange(const std::string& label, const std::vector<Rank>& members,
                             const at::Tensor& on_device) {
  const Buffer nothing = as_buffer(on_device).slice(0, 0);
  return {label, members, {members.size(), nothing}, {members.size(), nothing}};
}

}  // namespace

void DirectReductions::start(const FlatParameter& flat, const at::Tensor& whole,
                             const at::Tensor& sum, const Options& options,
                             std::function<void()> done) {
  const DataGroups& groups = *flat.groups;
  Reduction& reduction = open_.emplace_back(Reduction{flat.label, groups, sum,
                                                      options.crosses && groups.replicas.size() > 1,
                                                      std::move(done), options.is_first});
  if (groups.sums_in_order) {
    launch_in_order(reduction, whole, options.senders);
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
void DirectReductions::launch_in_order(Reduction& reduction, const at::Tensor& whole,
                                       const std::vector<int>& senders) const {
  const DataGroups& groups = reduction.groups;
  const auto sends = [&](int member) {
    return senders.empty() || std::ranges::binary_search(senders, member);
  };
  const auto part_for = [&](int member) {
    return part_of(whole.view({groups.shards(), -1})[member % groups.shards()],
                   member / groups.shards(), groups.replicas.size());
  };
  const at::Tensor own = part_of(reduction.sum, groups.replica(), groups.replicas.size());
  ExchangeParts request = empty_exchange(reduction.label, groups.everyone, own);
  for (int member = 0; member < groups.size(); ++member) {
    const bool is_self = member == groups.index;
    if (!is_self && sends(groups.index))
      request.sends[member] = context_.rank_context.to_buffer(part_for(member));
    if (!sends(member)) continue;
    const at::Tensor part = is_self ? part_for(member) : at::empty_like(own);
    if (!is_self) request.receives[member] = context_.rank_context.to_buffer(part);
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
  const auto arrivals = std::exchange(reduction.arrivals, {});
  if (stage == Stage::in_order) {
    add_in_order(arrivals, reduction.is_first);
  } else {
    for (const auto& [arrived, values] : arrivals)
      unpack(reduction.groups.wire, arrived, values, /*overwrites=*/stage == Stage::from_owner);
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
