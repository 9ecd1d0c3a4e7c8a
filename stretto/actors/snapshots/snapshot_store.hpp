// The snapshot protocol. Each rank has two regions: one holds the snapshot that must stay, and the
// next is written on the other, beside copies of files from the host before. A commit seals the
// regions, and confirms them once all are sealed. Only a snapshot that is confirmed somewhere is
// ever recovered, so none is given up for one that lacks a copy.
#pragma once

#include <memory>
#include <vector>

#include "stretto/actors/snapshots.hpp"
#include "stretto/actors/snapshots/regions.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail::inline actors {

/// `restarts` is the job's. `collectives` must outlast every call.
std::shared_ptr<Snapshots> make_snapshots(Collectives& collectives,
                                          std::shared_ptr<Regions> regions,
                                          const RankPosition& position, std::vector<Rank> members,
                                          int restarts);

}  // namespace stretto::detail::inline actors
