// Algorithms for small calls, whose time is the number of their steps.
#include <bit>

#include "stretto/transports/host/team.hpp"

namespace stretto::detail {

// The members beyond the largest power of two hand their values in first, and get the result last.
// Both ends of a step combine the same operands in the same order, so all end with the same bits.
Future<> doubling_all_reduce(const Team& team) {
  const Buffer& own = team.call.whole;
  const std::size_t core = std::bit_floor(team.size);
  if (team.self >= core) {
    co_await team.send(team.self - core, 0, own);
    co_await team.receive(team.self - core, 0, own);
    co_return;
  }

  const Scratch scratch(team.resources);
  const Buffer other = scratch.first(own.bytes);
  const bool has_extra = team.self + core < team.size;
  if (has_extra) {
    co_await team.receive(team.self + core, 0, other);
    team.combine(own.data, other.data, own.data, own.bytes);
  }
  for (std::size_t distance = 1; distance < core; distance *= 2) {
    const std::size_t partner = team.self ^ distance;
    co_await when_all({team.receive(partner, 0, other), team.send(partner, 0, own)});
    const bool is_lower = team.self < partner;
    team.combine((is_lower ? own : other).data, (is_lower ? other : own).data, own.data, own.bytes);
  }
  if (has_extra) co_await team.send(team.self + core, 0, own);
}

// A binomial tree: counted from the root, a member's parent is itself without its highest bit.
Future<> tree_broadcast(const Team& team) {
  const std::size_t root = index_of(team.call.group.members, team.call.root);
  const std::size_t place = (team.self + team.size - root) % team.size;
  if (place > 0) co_await team.receive(root + place - std::bit_floor(place), 0, team.call.whole);
  std::vector<Future<>> sends;
  for (std::size_t distance = std::bit_ceil(place + 1); place + distance < team.size;
       distance *= 2) {
    sends.push_back(team.send(team.self + distance, 0, team.call.whole));
  }
  co_await when_all(sends);
}

Future<> dissemination_barrier(const Team& team) {
  for (std::size_t distance = 1; distance < team.size; distance *= 2) {
    co_await when_all({team.receive(team.self + team.size - distance, 0, {}),
                       team.send(team.self + distance, 0, {})});
  }
}

}  // namespace stretto::detail
