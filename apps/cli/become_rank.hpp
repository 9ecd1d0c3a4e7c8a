// When another launcher, such as torchrun or srun, has started a command as one of its ranks, the
// command becomes that rank instead of launching a job.
#pragma once

#include <optional>

#include "apps/cli/launch_flags.hpp"
#include "stretto/launch/rendezvous/external_rank.hpp"

namespace stretto::detail::inline apps {

/// Nothing if the command is to launch: no launcher started it, or one started it alone and its
/// flags ask for more. Throws UsageError if a flag cannot be honoured by one rank among others.
std::optional<ExternalRank> external_rank_of(const CLI::App& command, const LaunchFlags& flags);

/// Replaces this process by the program, so that the launcher's signals reach the rank itself.
/// Returns only under --dry-run.
int become_rank(const ExternalRank& external_rank, const CLI::App& command,
                const LaunchFlags& flags, Program program);

}  // namespace stretto::detail::inline apps
