// Reads the specifications that `--fault` takes.
#pragma once

#include <string>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline actors {

/// Checks the ranks and hosts that they name against `hosts`. A number that is given as a range is
/// drawn with `seed`. Throws UsageError.
std::vector<Fault> parse_faults(const std::vector<std::string>& specs,
                                const std::vector<Host>& hosts, std::uint64_t seed);

/// That of STRETTO_SEED, if it is set. Throws UsageError.
std::optional<std::uint64_t> given_seed();

}  // namespace stretto::detail::inline actors
