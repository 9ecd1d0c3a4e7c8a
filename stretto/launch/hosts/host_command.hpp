// How a command gets to run on a host: directly, through a remote shell, or through srun.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline launch {

/// Splits at spaces, minding quotes and backslashes as a shell does, but expands nothing. Throws
/// UsageError, starting with `origin`, if there is no word or a quote is left open.
std::vector<std::string> split_words(std::string_view text, std::string_view origin);

/// The local command that runs `words` on that host, after the job's --command-prefix, with the
/// same standard streams.
std::vector<std::string> command_on(const Host& host, const LaunchOptions& launch_options,
                                    const std::vector<std::string>& words);

}  // namespace stretto::detail::inline launch
