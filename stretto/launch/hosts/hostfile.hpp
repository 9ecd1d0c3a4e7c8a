// Lists of hosts in the dialects of DeepSpeed, Open MPI, MPICH, PBS and Slurm. Both functions are
// pure. Each host comes once, where it is first named, with a rank for each of its slots. There is
// at least one, within max_hosts and max_ranks; anything else throws UsageError.
#pragma once

#include <string_view>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline launch {

constexpr std::size_t max_hostfile_bytes = std::size_t{4} << 20;

/// Errors start with `origin`, the line's number and its text.
std::vector<Host> parse_hostfile(std::string_view text, std::string_view origin);

/// As in "a:2,b[01-04]:8". Errors start with `origin` and the text.
std::vector<Host> parse_host_list(std::string_view text, std::string_view origin);

}  // namespace stretto::detail::inline launch
