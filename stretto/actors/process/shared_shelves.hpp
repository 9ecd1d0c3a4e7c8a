// Shelves as files without a name, which the agent holds open and its ranks map. They are in no
// file system, so nothing is left of them however the agent ends.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "stretto/actors/snapshots/shelves.hpp"
#include "stretto/transports/tcp/descriptor.hpp"

namespace stretto::detail {

/// Tells a rank where its host's shelves are.
constexpr const char* shelves_variable = "STRETTO_SHELVES";

/// The agent's side.
class ShelfFiles {
 public:
  /// Adds shelves until there are enough for that many ranks.
  void provide(int ranks);
  void drop() { files_.clear(); }
  /// The value of shelves_variable. Empty if there are none.
  std::string location() const;

 private:
  std::vector<Descriptor> files_;
};

/// Those of this process's agent. Throws UsageError if it was told of none.
std::shared_ptr<Shelves> inherited_shelves();

}  // namespace stretto::detail
