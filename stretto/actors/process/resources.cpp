#include "stretto/actors/process/resources.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <thread>

#include <sched.h>

#include "stretto/actors/host_setup.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

// The tightest quota from this process's group (version 2) up to the root.
int limit_by_quota(int cores) {
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (fs::path group = line.substr(3);; group = group.parent_path()) {
      std::ifstream limit("/sys/fs/cgroup" / group.relative_path() / "cpu.max");
      long quota = 0;
      long period = 0;
      if (limit >> quota >> period && period > 0) {
        cores = static_cast<int>(std::clamp<long>(quota / period, 1, cores));
      }
      if (!group.has_relative_path()) break;
    }
  }
  return cores;
}

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const int cores =
      known ? CPU_COUNT(&allowed) : static_cast<int>(std::thread::hardware_concurrency());
  return limit_by_quota(std::max(cores, 1));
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
  return variables;
}

fs::path running_program() { return fs::read_symlink("/proc/self/exe"); }

}  // namespace stretto::detail
