#include "stretto/launch/hosts/resources.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <thread>

#include <fmt/format.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include "stretto/launch/hosts/host_setup.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/support/hash.hpp"
#include "stretto/transports/cuda/settings.hpp"

namespace stretto::detail::inline launch {
namespace {

namespace fs = std::filesystem;

// The folders of this process's control group and of those above it. Version 1 has a hierarchy for
// each controller; version 2 has only one, whose controller is the empty string.
std::vector<fs::path> control_groups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  const std::string marker = ":" + controller + ":/";
  for (std::string line; std::getline(groups, line);) {
    const std::size_t start = line.find(':');
    if (start == std::string::npos || line.compare(start, marker.size(), marker) != 0) continue;
    for (fs::path group = line.substr(start + marker.size());; group = group.parent_path()) {
      folders.push_back(root / "sys/fs/cgroup" / controller / group);
      if (!group.has_relative_path()) break;
    }
  }
  return folders;
}

int limit_by_quota(const fs::path& root, int cores) {
  const auto limit_by = [&](std::istream& quotas, std::istream& periods) {
    long quota = 0;
    long period = 0;
    if (quotas >> quota && periods >> period && quota > 0 && period > 0) {
      cores = static_cast<int>(std::clamp<long>(quota / period, 1, cores));
    }
  };
  for (const fs::path& group : control_groups(root, "")) {
    std::ifstream both(group / "cpu.max");
    limit_by(both, both);
  }
  for (const char* controller : {"cpu", "cpu,cpuacct"}) {
    for (const fs::path& group : control_groups(root, controller)) {
      std::ifstream quota(group / "cpu.cfs_quota_us");
      std::ifstream period(group / "cpu.cfs_period_us");
      limit_by(quota, period);
    }
  }
  return cores;
}

// The number after that word in the file, or the first if `key` is empty.
std::optional<std::size_t> number_in(const fs::path& file, const std::string& key = "") {
  std::ifstream words(file);
  for (std::string word; word != key && words >> word;) {
  }
  std::size_t number = 0;
  return words >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

int usable_cores(const fs::path& root) {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const int cores =
      known ? CPU_COUNT(&allowed) : static_cast<int>(std::thread::hardware_concurrency());
  return limit_by_quota(root, std::max(cores, 1));
}

std::size_t free_memory_bytes(const fs::path& root) {
  const auto kibibytes = number_in(root / "proc/meminfo", "MemAvailable:");
  std::size_t free = kibibytes ? *kibibytes << 10 : std::numeric_limits<std::size_t>::max();
  const auto limit_by = [&](const fs::path& limit, const char* usage, const std::string& prefix) {
    const fs::path group = limit.parent_path();
    const std::optional<std::size_t> most = number_in(limit);
    if (!most) return;
    std::size_t used = number_in(group / usage).value_or(0);
    // The page cache counts as free, since the kernel reclaims it.
    for (const char* cache : {"active_file", "inactive_file"}) {
      used -= std::min(used, number_in(group / "memory.stat", prefix + cache).value_or(0));
    }
    free = std::min(free, *most - std::min(*most, used));
  };
  for (const fs::path& group : control_groups(root, "")) {
    limit_by(group / "memory.max", "memory.current", "");
    limit_by(group / "memory.high", "memory.current", "");
  }
  for (const fs::path& group : control_groups(root, "memory")) {
    limit_by(group / "memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return free;
}

int visible_gpus() {
  int devices = 0;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator("/dev", error)) {
    constexpr std::string_view prefix = "nvidia";
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix) && name.find_first_of("0123456789") == prefix.size()) ++devices;
  }
  const char* chosen = std::getenv(devices_variable);
  if (chosen == nullptr) return devices;
  return std::min(devices, static_cast<int>(device_entries(chosen).size()));
}

std::map<std::string, std::string> own_host_variables() {
  std::map<std::string, std::string> variables;
  for (const char* name : host_variables) {
    if (const char* value = std::getenv(name)) variables[name] = value;
  }
  if (const auto interface = nccl_setting(nccl_interface_variable)) {
    variables[nccl_interface_variable] = *interface;
  }
  return variables;
}

void allow_open_files(std::size_t needed) {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur >= needed) return;
  files.rlim_cur = needed;
  if (setrlimit(RLIMIT_NOFILE, &files) != 0) {
    throw UsageError(fmt::format("this job needs {} open files, and `ulimit -Hn` allows {}", needed,
                                 files.rlim_max));
  }
}

std::string host_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

std::string kind_of_cpu() {
  std::string kind;
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {
    for (const char* key : {"model name", "flags", "CPU part", "Features"}) {
      if (line.starts_with(key)) kind += line;
    }
  }
  return kind;
}

std::uint64_t machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  return hash_of(host_name(), boot, fs::read_symlink("/proc/self/ns/net", unknown).string(),
                 fs::read_symlink("/proc/self/ns/ipc", unknown).string());
}

fs::path running_program() { return fs::read_symlink("/proc/self/exe"); }

}  // namespace stretto::detail::inline launch
