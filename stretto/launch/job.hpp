// What to run and where: the plan that a coordinator carries out. It is plain data.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "stretto/launch/faults.hpp"
#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline launch {

/// This limit keeps an agent within the usual hard limit of 4,096 open files.
constexpr int max_ranks_per_host = 256;
constexpr int max_hosts = 4096;
constexpr int max_ranks = 65536;
/// The most processes over a job's whole life, restarts included.
constexpr int max_nodes = 1 << 30;

/// A program with its arguments, and the variables to add to those that it inherits.
struct Command {
  std::vector<std::string> arguments;
  std::map<std::string, std::string> variables;
  /// The working folder. Empty means that of the parent.
  std::string folder;
  /// If given, as "--local-rank", each rank gets a last argument such as "--local-rank=2".
  std::string local_rank_flag;
  /// If it is a Python program, its next process does its imports ahead of a restart.
  bool restarts_warm = false;
};

/// How a host's agent is started.
enum class Access : std::uint8_t { direct, remote_shell, srun };

struct Host {
  std::string name;
  int ranks = 1;
  /// Each rank's slot, which picks its GPU, in rising order. Empty means the first ones.
  std::vector<int> slots;
  Access access = Access::direct;
  /// The user and port for the remote shell. Empty and 0 mean its defaults.
  std::string user;
  int port = 0;
  /// For srun: how many GPUs the allocation has here.
  int allocated_gpus = 0;

  bool operator==(const Host&) const = default;
};

inline int count_ranks(const std::vector<Host>& hosts) {
  int ranks = 0;
  for (const Host& host : hosts) ranks += host.ranks;
  return ranks;
}

/// How the launcher reaches the hosts, and how they connect back to it.
struct LaunchOptions {
  std::vector<std::string> remote_shell{"ssh"};
  /// Comes before the agent's command on every host.
  std::vector<std::string> prefix;
  /// The only address to listen on. Empty means all of them, or loopback if every host is this one.
  std::string address;
  /// 0 means any free port.
  std::uint16_t port = 0;
  Duration start_timeout = std::chrono::seconds(12);
};

struct Job {
  Command command;
  /// Ranks fill them in order.
  std::vector<Host> hosts;
  /// Compute threads per rank. 0 divides each host's cores among its ranks.
  int threads = 0;
  Duration heartbeat_timeout = std::chrono::seconds(10);
  Duration stall_timeout = std::chrono::minutes(10);
  /// The folder for a log of each rank's output. Empty means no logs.
  std::filesystem::path log_folder;
  /// The program is Stretto's own. Rank 0's output then passes through untagged and at once, and
  /// a failed job has status 1 or 2, however its rank ended.
  bool built_in = false;
  LaunchOptions launch_options;
  /// Each rank takes one of the GPUs that CUDA_VISIBLE_DEVICES names, if it names any.
  bool takes_gpus = true;
  /// CUDA_VISIBLE_DEVICES for the hosts that have none of their own.
  std::optional<std::string> default_devices;
  std::vector<Fault> faults;

  /// The most restarts in a row that make no progress.
  int max_restarts = 0;
  /// The fewest ranks to go on with. 0 means all.
  int min_ranks = 0;
  /// A job that goes on with fewer ranks keeps a multiple of this many.
  int rank_multiple = 1;
  /// `hosts` with all their slots, then the spare hosts. Empty if there is nothing to spare.
  std::vector<Host> offered;
  /// Steps between snapshots in memory. 0 chooses automatically, and no value turns them off.
  std::optional<std::int64_t> snapshot_every = 0;
  /// The file that records failures, restarts and stops. Empty means none.
  std::filesystem::path events_file;
  /// Each of these ranks fails and is restarted alone.
  std::set<Rank> independent;
  /// If not 0, the job is elastic: it has as many ranks as its hosts offer, up to this many.
  int most_ranks = 0;
  /// How many times an elastic job may start an agent, each of which has a number of its own.
  int most_agents = 1 << 20;
  /// It outlives its launcher, and the loss of any one host.
  bool is_detached = false;

  /// Every host that may come to run ranks.
  const std::vector<Host>& pool() const { return offered.empty() ? hosts : offered; }
  bool is_elastic() const { return most_ranks > 0; }
  bool has_goodput() const { return is_elastic() || is_detached; }
  bool may_restart() const { return max_restarts > 0 || is_elastic() || is_detached; }
  bool is_local() const {
    return !is_elastic() &&
           std::ranges::count(pool(), Access::direct, &Host::access) == std::ssize(pool());
  }
};

struct JobResult {
  int status = 0;
  /// Empty if all went well.
  std::string report;
  /// Only this coordinator has ended. The job may go on under another.
  bool is_deposed = false;

  bool is_misuse() const { return status == 2; }
  bool operator==(const JobResult&) const = default;
};

}  // namespace stretto::detail::inline launch
