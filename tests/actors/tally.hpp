// A stand-in for training, on real ranks and simulated ones: a table of numbers, cut into a range
// for each rank. Each step mixes the sum of all cells into each, so one stale cell spoils them all.
#pragma once

#include <cstdint>
#include <vector>

#include "stretto/actors/snapshots.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail {

class Tally {
 public:
  Tally(Collectives& collectives, const RankPosition& position, std::size_t cells);

  const std::vector<Rank>& members() const { return group_.members; }
  std::int64_t step() const { return step_; }

  /// One step. Returns the greatest `vote` of any rank.
  Future<int> advance(int vote = 0);
  /// False if there is no room.
  Future<bool> save(Snapshots& snapshots);
  /// From whatever layout saved it. Does nothing if there is no snapshot.
  Future<> restore(Snapshots& snapshots);
  /// Whether every rank holds what one process would after as many steps.
  Future<bool> is_right();

 private:
  using Cells = std::vector<std::int64_t>;

  Future<Cells> reduce(const Cells& own, Reduction reduction);
  Cells own_range(const Cells& all) const;

  Collectives& collectives_;
  RankPosition placement_;
  Group group_;
  std::size_t cells_;
  Cells own_;
  std::int64_t step_ = 0;
};

}  // namespace stretto::detail
