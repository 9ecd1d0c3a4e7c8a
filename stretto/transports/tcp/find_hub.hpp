// Finds which of its host's addresses leads to a hub. Some cannot be reached from here, and some,
// such as loopback or a Docker bridge, lead to another host. So an address counts only if the peer
// there proves that it holds the secret.
#pragma once

#include <string>
#include <vector>

#include "stretto/transports/tcp/star.hpp"

namespace stretto::detail::inline transports {

/// Blocks for a few seconds at most. Earlier addresses get a head start. If none leads to the hub,
/// it throws with the reason for each. If `star` has the secret of a MissingSecretReport,
/// `announced_node` tells the hub which node lacks the real one.
std::string find_hub(const Star& star, const std::vector<std::string>& addresses,
                     Rank announced_node = -1);

}  // namespace stretto::detail::inline transports
