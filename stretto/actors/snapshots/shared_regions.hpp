// Regions as files without a name, which the agent holds open and its ranks map. They are in no
// file system, so nothing is left of them however the agent ends.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "stretto/actors/snapshots/regions.hpp"
#include "stretto/actors/snapshots/rescue.hpp"
#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline actors {

/// Tells a rank where its host's regions are.
constexpr const char* regions_variable = "STRETTO_SHELVES";

/// The agent's side. Make it before the agent forks, so that both of its processes hold them.
class RegionFiles {
 public:
  /// `slots` is the most ranks that the host may come to run. An empty region takes no memory.
  explicit RegionFiles(int slots);

  /// From now on, location() lists enough regions for that many ranks.
  void provide(int ranks);
  /// Empties every region.
  void drop();
  /// The value of regions_variable. Empty if there are none.
  std::string location() const;
  /// The snapshots that have a folder and that the next job may need, in the order in which to
  /// write them. Call it only when no rank is left.
  std::vector<HeldSnapshot> newest(std::uint64_t job) const;

 private:
  std::string location_of(std::size_t regions) const;

  std::vector<Descriptor> files_;
  std::size_t provided_ = 0;
};

/// The regions of this process's agent. Throws UsageError if regions_variable is not set.
std::shared_ptr<Regions> inherited_regions();

}  // namespace stretto::detail::inline actors
