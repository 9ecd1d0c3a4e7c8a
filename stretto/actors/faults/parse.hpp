// Reads the specifications that `--fault` takes.
#pragma once

#include <string>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline actors {

/// Checks the ranks and hosts that they name against `hosts`. Throws UsageError.
std::vector<Fault> parse_faults(const std::vector<std::string>& specs,
                                const std::vector<Host>& hosts);

}  // namespace stretto::detail::inline actors
