// The snapshot protocol. Each rank has two regions: one holds the snapshot that must stay, and the
// next is written to the other, beside copies of files from the previous host. A commit has two
// phases: every rank seals its region, and confirms it once all are sealed. Only a snapshot that is
// confirmed on some host is ever recovered, so a complete one is never given up for one that lacks
// a copy.
#pragma once

#include <memory>
#include <vector>

#include "stretto/actors/snapshots.hpp"
#include "stretto/actors/snapshots/regions.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail::inline actors {

/// `restarts` is how often the job has been restarted. `collectives` must outlast every call.
std::shared_ptr<Snapshots> make_snapshots(Collectives& collectives,
                                          std::shared_ptr<Regions> regions,
                                          const RankPosition& position, std::vector<Rank> members,
                                          int restarts);

}  // namespace stretto::detail::inline actors
