// What this host offers a job, found without loading any driver.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace stretto::detail {

/// Those that this process may run on, within its control group's quota.
int usable_cores();

/// NVIDIA devices, less those that CUDA_VISIBLE_DEVICES hides.
int visible_gpus();

/// Those of host_variables that are set.
std::map<std::string, std::string> own_host_variables();

std::filesystem::path running_program();

}  // namespace stretto::detail
