#include "stretto/launch/hosts/slurm.hpp"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <sstream>

#include <fmt/format.h>
#include <sys/wait.h>

#include "stretto/launch/hosts/host_names.hpp"
#include "stretto/launch/hosts/hostfile.hpp"
#include "stretto/launch/process/children.hpp"

namespace stretto::detail::inline launch {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Empty if `start` is not there.
std::string_view between(std::string_view text, std::string_view start, char end) {
  const std::size_t at = text.find(start);
  if (at == text.npos) return {};
  text.remove_prefix(at + start.size());
  return text.substr(0, text.find(end));
}

// Asks scontrol, since no variable gives each host's GPUs. If it cannot be run, job steps get the
// GPUs that Slurm gives by default. scontrol has a timeout of its own.
std::string describe_job() try {
  constexpr std::size_t max_bytes = std::size_t{4} << 20;
  const Command command{
      {"scontrol", "--details", "show", "job", std::string(variable("SLURM_JOB_ID"))}};
  const Descriptor null = open_null();
  Pipe output = make_pipe();
  const pid_t process =
      spawn(command, {{null.number(), output.write_end.number(), null.number()}, SIGKILL});
  output.write_end = {};
  std::string text = read_up_to(output.read_end.number(), max_bytes);
  output.read_end = {};
  waitpid(process, nullptr, 0);
  return text;
} catch (const UsageError&) {
  return "";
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
  const bool by_gpu = variable("SLURM_NTASKS").empty() || std::ranges::max(slots) == 1;
  std::map<std::string, int> gpus = parse_gpus_by_host(describe_job());
  for (std::size_t place = 0; place < hosts.size(); ++place) {
    Host& host = hosts[place];
    host.allocated_gpus = std::min(gpus[host.name], max_ranks_per_host);
    host.ranks = by_gpu && host.allocated_gpus > 0 ? host.allocated_gpus : slots[place];
  }
  return hosts;
}

// As in "Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0,2),nic:1(IDX:0)".
std::map<std::string, int> parse_gpus_by_host(std::string_view job) {
  std::map<std::string, int> gpus;
  std::istringstream lines{std::string(job)};
  for (std::string line; std::getline(lines >> std::ws, line);) {
    if (!line.starts_with("Nodes=")) continue;
    int count = 0;
    std::string_view rest = between(line, " GRES=", ' ');
    while (!rest.empty()) {
      const std::string_view numbers = between(rest, "(IDX:", ')');
      if (const std::string_view kind = rest.substr(0, rest.find_first_of(":("));
          kind == "gpu" && !numbers.empty()) {
        count += static_cast<int>(expand_names(fmt::format("[{}]", numbers)).size());
      }
      const std::size_t end = rest.find("),");
      rest.remove_prefix(end == rest.npos ? rest.size() : end + 2);
    }
    for (const Host& host : parse_host_list(between(line, "Nodes=", ' '), "scontrol's nodes")) {
      gpus[host.name] = count;
    }
  }
  return gpus;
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
        "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND",
        "SLURM_GRES", "SLURM_HOSTFILE", "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_NODE",
        "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK"}) {
    words.insert(words.end(), {"-u", name});
  }
  words.insert(words.end(), {"srun", "--nodes=1", "--ntasks=1", "--nodelist=" + host.name,
                             "--overlap", "--whole", "--cpu-bind=none", "--mpi=none",
                             "--export=ALL", "--input=all", "--job-name=stretto"});
  // A step otherwise inherits the job's request, which is for one task or for all hosts.
  if (host.allocated_gpus > 0) words.push_back(fmt::format("--gpus={}", host.allocated_gpus));
  return words;
}

}  // namespace stretto::detail::inline launch
