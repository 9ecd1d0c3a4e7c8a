// The whole is cut into one range per member, and each range into chunks. Chunk c of every range
// makes up column c, which goes round the ring on its own; a few columns are under way at once.
// Range i is summed in the order i+1, i+2, ..., i.
#include <algorithm>
#include <array>
#include <optional>

#include "stretto/transports/host/team.hpp"

namespace stretto::detail::inline transports {
namespace {

constexpr std::size_t columns_at_once = 4;
constexpr std::size_t most_cached_bytes = std::size_t{4} << 20;

constexpr std::size_t divide_up(std::size_t total, std::size_t part) {
  return (total + part - 1) / part;
}

/// Cut short, or empty, where the buffer ends.
Buffer clipped(const Buffer& buffer, std::size_t offset, std::size_t bytes) {
  offset = std::min(offset, buffer.bytes);
  return buffer.slice(offset, std::min(bytes, buffer.bytes - offset));
}

struct Column {
  /// This column's chunk of the range that belongs to the member `back` places before this one.
  Buffer chunk(std::size_t back) const {
    const std::size_t range = (team.self + team.size - back) % team.size;
    return chunk_of(clipped(team.call.whole, range * range_bytes, range_bytes));
  }
  Buffer chunk_of(const Buffer& range) const {
    return clipped(range, number * chunk_bytes, chunk_bytes);
  }

  /// Sends to the next member while it receives from the previous.
  Future<> pass(std::size_t step, const Buffer& out, const Buffer& in) const {
    const std::uint64_t tag = (number * 2 * team.size) + step;
    return when_all(
        {team.receive(team.self + team.size - 1, tag, in), team.send(team.self + 1, tag, out)});
  }

  const Team& team;
  std::size_t range_bytes;
  std::size_t number;
};

using Work = Future<> (*)(const Column& column);

Future<> run_columns(Column column, Work work) {
  for (; column.number * chunk_bytes < column.range_bytes; column.number += columns_at_once) {
    if (column.number >= columns_at_once) co_await column.team.yield();
    co_await work(column);
  }
}

Future<> for_each_column(const Team& team, std::size_t range_bytes, Work work) {
  std::vector<Future<>> strands;
  for (std::size_t first = 0; first < columns_at_once && first * chunk_bytes < range_bytes;
       ++first) {
    strands.push_back(run_columns({team, range_bytes, first}, work));
  }
  return when_all(strands);
}

void place_own(const Column& column, const Buffer& own) {
  const Buffer place = column.chunk(0);
  if (column.range_bytes < most_cached_bytes || own.data == place.data) return copy(own, place);
  copy_past_cache(own.data, place.data, own.bytes);
}

Future<> gather(const Column& column, Buffer own) {
  const std::size_t size = column.team.size;
  for (std::size_t step = 0; step + 1 < size; ++step) {
    const Future<> passed =
        column.pass(size + step, step == 0 ? own : column.chunk(step), column.chunk(step + 1));
    if (step == 0) place_own(column, own);
    co_await passed;
  }
  if (size == 1) copy(own, column.chunk(0));
}

// It writes to `result` alone. One scratch chunk receives a partial sum while the other sends one.
Future<> reduce(const Column& column, Buffer result) {
  const Team& team = column.team;
  if (team.size == 1) co_return copy(column.chunk(0), result);
  std::array<std::optional<ScratchChunk>, 2> scratch;
  Buffer outgoing = column.chunk(1);
  for (std::size_t step = 1; step < team.size; ++step) {
    const Buffer own = column.chunk(step + 1);
    const Buffer partial = scratch.at(step % 2).emplace(team.resources).first(own.bytes);
    co_await column.pass(step - 1, outgoing, partial);
    outgoing = step + 1 == team.size ? result : partial;
    team.combine(partial.data, own.data, outgoing.data, own.bytes);
  }
}

}  // namespace

Future<> ring_all_gather(const Team& team) {
  return for_each_column(team, team.call.shard.bytes, [](const Column& column) {
    return gather(column, column.chunk_of(column.team.call.shard));
  });
}

Future<> ring_reduce_scatter(const Team& team) {
  return for_each_column(team, team.call.shard.bytes, [](const Column& column) {
    return reduce(column, column.chunk_of(column.team.call.shard));
  });
}

Future<> ring_all_reduce(const Team& team) {
  const std::size_t element_bytes = size_of(team.call.dtype);
  const std::size_t range_bytes =
      divide_up(team.call.whole.bytes / element_bytes, team.size) * element_bytes;
  return for_each_column(team, range_bytes, [](const Column& column) -> Future<> {
    co_await reduce(column, column.chunk(0));
    co_await gather(column, column.chunk(0));
  });
}

// Each chunk is summed along the ring, from the member after the root to the root.
Future<> ring_reduce(const Team& team) {
  return for_each_column(team, team.call.whole.bytes, [](const Column& column) -> Future<> {
    const Team& ring = column.team;
    const std::size_t root = index_of(ring.call.group.members, ring.call.root);
    const Buffer own = column.chunk_of(ring.call.whole);
    if (ring.self == (root + 1) % ring.size) {
      co_return co_await ring.send(ring.self + 1, column.number, own);
    }
    const ScratchChunk scratch(ring.resources);
    const Buffer partial = scratch.first(own.bytes);
    co_await ring.receive(ring.self + ring.size - 1, column.number, partial);
    ring.combine(partial.data, own.data, ring.self == root ? own.data : partial.data, own.bytes);
    if (ring.self != root) co_await ring.send(ring.self + 1, column.number, partial);
  });
}

Future<> ring_broadcast(const Team& team) {
  return for_each_column(team, team.call.whole.bytes, [](const Column& column) -> Future<> {
    const Team& ring = column.team;
    const std::size_t root = index_of(ring.call.group.members, ring.call.root);
    const Buffer chunk = column.chunk_of(ring.call.whole);
    if (ring.self != root) co_await ring.receive(ring.self + ring.size - 1, column.number, chunk);
    if ((ring.self + 1) % ring.size != root)
      co_await ring.send(ring.self + 1, column.number, chunk);
  });
}

}  // namespace stretto::detail::inline transports
