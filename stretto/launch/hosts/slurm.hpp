// The Slurm allocation that this process runs in, as its variables and scontrol describe it.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline launch {

/// Empty outside an allocation. A host has a slot for each task, or for each GPU if no more than
/// one task a host was asked for. Throws UsageError if the variables cannot be read.
std::vector<Host> allocated_hosts();

/// From the output of `scontrol --details show job`.
std::map<std::string, int> parse_gpus_by_host(std::string_view job);

/// Whether srun has started this process as one of several.
bool is_one_of_many_tasks();

/// The start of an srun command that runs one task on that host, with all the resources that the
/// allocation has there.
std::vector<std::string> srun_words(const Host& host);

}  // namespace stretto::detail::inline launch
