#include "stretto/transports/cuda/numa.hpp"

#include <fstream>

#include <sched.h>

namespace stretto::detail::inline transports {
namespace {

namespace fs = std::filesystem;

/// From a list such as "0-23,48-71,95".
cpu_set_t read_cores(const fs::path& path) {
  cpu_set_t cores{};
  std::ifstream list(path);
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    for (int core = first; core <= last && core < CPU_SETSIZE; ++core) CPU_SET(core, &cores);
  }
  return cores;
}

}  // namespace

void bind_to_cores_near(const fs::path& device) {
  const cpu_set_t near = read_cores(device / "local_cpulist");
  for (const fs::path& task : fs::directory_iterator("/proc/self/task")) {
    const pid_t thread = std::stoi(task.filename());
    cpu_set_t cores{};
    if (sched_getaffinity(thread, sizeof cores, &cores) != 0) continue;  // It has ended.
    CPU_AND(&cores, &cores, &near);
    if (CPU_COUNT(&cores) > 0) sched_setaffinity(thread, sizeof cores, &cores);
  }
}

}  // namespace stretto::detail::inline transports
