// Finds a hub among its host's addresses. Some lead nowhere from here, and some, such as loopback
// or a Docker bridge, lead to another host, so only a proof of the secret counts.
#pragma once

#include <string>
#include <vector>

#include "stretto/transports/tcp/star.hpp"

namespace stretto::detail::inline transports {

/// Blocks for a few seconds at most. Earlier addresses get a head start. If none leads to the hub,
/// it throws with what became of each. If `star` has the secret of a Doorbell, it may ring for a
/// node.
std::string find_hub(const Star& star, const std::vector<std::string>& addresses,
                     Rank ringing_for = -1);

}  // namespace stretto::detail::inline transports
