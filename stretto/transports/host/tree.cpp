// Algorithms for small calls, whose time is the number of their steps.
//
// The tree joins neighbouring members into pairs, neighbouring pairs into fours, and so on. A
// host's ranks are neighbours, so they are joined before anything leaves the host. Yet the tree
// knows nothing of hosts, and so a sum has the same bits wherever its ranks run.
#include <algorithm>
#include <bit>

#include "stretto/transports/host/team.hpp"

namespace stretto::detail::inline transports {
namespace {

/// Where the tree's second half begins.
std::size_t middle(const Team& team) { return std::bit_ceil(team.size) / 2; }

// Values go up to the first members of the two halves, which swap them, and come down again.
Future<> combine_whole(const Team& team, Buffer own, Kernel combine) {
  const std::size_t self = team.self;
  const bool leads_a_half = self % middle(team) == 0;
  // The size of the subtree that this member leads, itself included.
  const std::size_t span = leads_a_half ? middle(team) : std::size_t{1} << std::countr_zero(self);
  const ScratchChunk scratch(team.resources);
  const Buffer other = scratch.first(own.bytes);

  for (std::size_t distance = 1; distance < span && self + distance < team.size; distance *= 2) {
    co_await team.receive(self + distance, 0, other);
    combine(own.data, other.data, own.data, own.bytes);
  }
  if (leads_a_half) {
    co_await when_all({team.send(self ^ span, 0, own), team.receive(self ^ span, 0, other)});
    combine((self == 0 ? own : other).data, (self == 0 ? other : own).data, own.data, own.bytes);
  } else {
    co_await team.send(self - span, 0, own);
    co_await team.receive(self - span, 0, own);
  }
  std::vector<Future<>> sends;
  for (std::size_t distance = span / 2; distance > 0; distance /= 2) {
    if (self + distance < team.size) sends.push_back(team.send(self + distance, 0, own));
  }
  co_await when_all(sends);
}

/// Sums a copy of the whole, and leaves in `result` the bytes of that sum from `offset` on.
Future<> reduce_into(const Team& team, std::size_t offset, Buffer result) {
  const ScratchChunk scratch(team.resources);
  const Buffer sum = scratch.first(team.call.whole.bytes);
  copy(team.call.whole, sum);
  co_await combine_whole(team, sum, team.combine);
  copy(sum.slice(offset, result.bytes), result);
}

Buffer own_range(const Team& team) {
  return team.call.whole.slice(team.self * team.call.shard.bytes, team.call.shard.bytes);
}

}  // namespace

Future<> tree_all_reduce(const Team& team) {
  return combine_whole(team, team.call.whole, team.combine);
}

// An all-reduce of bytes, in which each member has zeros outside its own range.
Future<> tree_all_gather(const Team& team) {
  const Buffer& whole = team.call.whole;
  const Buffer own = own_range(team);
  copy(team.call.shard, own);
  std::fill(whole.data, own.data, std::byte{});
  std::fill(own.data + own.bytes, whole.data + whole.bytes, std::byte{});
  return combine_whole(team, whole, kernel_for(DType::uint8, Reduction::sum));
}

Future<> tree_reduce_scatter(const Team& team) {
  return reduce_into(team, team.self * team.call.shard.bytes, team.call.shard);
}

Future<> tree_reduce(const Team& team) {
  const bool is_root = team.call.root == team.resources.parts.rank;
  return reduce_into(team, 0, is_root ? team.call.whole : Buffer());
}

// From the largest block down, the member that has the data gives it to the block's other half.
Future<> tree_broadcast(const Team& team) {
  const std::size_t root = index_of(team.call.group.members, team.call.root);
  std::vector<Future<>> sends;
  for (std::size_t half = middle(team); half > 0; half /= 2) {
    const std::size_t block = team.self & ~((2 * half) - 1);
    const std::size_t giver = root >= block && root < block + (2 * half) ? root : block;
    const std::size_t taker = giver < block + half ? block + half : block;
    if (team.self == taker) co_await team.receive(giver, 0, team.call.whole);
    if (team.self == giver && taker < team.size) {
      sends.push_back(team.send(taker, 0, team.call.whole));
    }
  }
  co_await when_all(sends);
}

}  // namespace stretto::detail::inline transports
