#include "stretto/actors/hosts/slurm.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "stretto/actors/hosts/host_names.hpp"
#include "stretto/actors/hosts/hostfile.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// "2(x3),1" is 2, 2, 2, 1.
std::vector<int> parse_tasks(std::string_view text, std::size_t hosts) try {
  if (text.empty()) return std::vector(hosts, 1);
  std::vector<int> tasks;
  for (const std::string_view run : split_list(text, ',')) {
    const std::string_view count = run.substr(0, run.ends_with(')') ? run.find("(x") : run.size());
    const std::string_view times =
        count == run ? "1" : run.substr(count.size() + 2, run.size() - count.size() - 3);
    tasks.insert(tasks.end(), parse_number(times, 1, max_hosts, "a repeat"),
                 parse_number(count, 1, max_ranks_per_host, "a host's number of tasks"));
    if (tasks.size() > hosts) break;
  }
  if (tasks.size() != hosts) throw UsageError(fmt::format("it does not fit {} hosts", hosts));
  return tasks;
} catch (const UsageError& error) {
  throw UsageError(fmt::format("SLURM_TASKS_PER_NODE {:?}: {}", text, error.what()));
}

}  // namespace

std::vector<Host> allocated_hosts() {
  const std::string_view names = variable("SLURM_JOB_NODELIST");
  if (names.empty() || variable("SLURM_JOB_ID").empty()) return {};
  std::vector<Host> hosts = parse_host_list(names, "SLURM_JOB_NODELIST");
  std::vector<int> slots = parse_tasks(variable("SLURM_TASKS_PER_NODE"), hosts.size());
  if (const std::string_view gpus = variable("SLURM_GPUS_ON_NODE");
      !gpus.empty() && std::ranges::max(slots) == 1) {
    const int count = parse_number(gpus, 0, max_ranks_per_host, "SLURM_GPUS_ON_NODE");
    std::ranges::fill(slots, std::max(count, 1));
  }
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    hosts[host].ranks = slots[host];
  }
  return hosts;
}

bool is_one_of_many_tasks() {
  const std::string_view tasks = variable("SLURM_STEP_NUM_TASKS");
  return !tasks.empty() && tasks != "1";
}

std::vector<std::string> srun_words(const Host& host) {
  std::vector<std::string> words{"env"};
  // srun reads these as flags. They describe the ranks, and would give the agent one rank's share.
  for (const char* name :
       {"SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_DISTRIBUTION", "SLURM_GPUS",
        "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_HOSTFILE", "SLURM_NTASKS_PER_GPU",
        "SLURM_NTASKS_PER_NODE", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK"}) {
    words.insert(words.end(), {"-u", name});
  }
  words.insert(words.end(), {"srun", "--nodes=1", "--ntasks=1", "--nodelist=" + host.name,
                             "--overlap", "--whole", "--cpu-bind=none", "--mpi=none",
                             "--export=ALL", "--input=all", "--job-name=stretto"});
  return words;
}

}  // namespace stretto::detail
