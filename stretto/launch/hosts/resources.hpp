// What this host offers a job, found without loading any driver.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace stretto::detail::inline launch {

/// The number of cores that this process may run on, within its control group's quota.
int usable_cores(const std::filesystem::path& root = "/");

/// What can be allocated without swapping, within the limits of this process's control groups.
/// `root` is where /proc and /sys are.
std::size_t free_memory_bytes(const std::filesystem::path& root = "/");

/// The number of NVIDIA devices, less those that CUDA_VISIBLE_DEVICES hides.
int visible_gpus();

/// The host_variables that are set here, and NCCL_SOCKET_IFNAME, which may also come from NCCL's
/// configuration files.
std::map<std::string, std::string> own_host_variables();

/// Raises this process's limit on open files if it is lower. Throws UsageError if it cannot.
void allow_open_files(std::size_t needed);

std::string host_name();
/// The model of this host's processor, and the instructions that it has.
std::string kind_of_cpu();

/// Equal for processes that can share memory and loopback, and for no others.
std::uint64_t machine_identity();

std::filesystem::path running_program();

}  // namespace stretto::detail::inline launch
