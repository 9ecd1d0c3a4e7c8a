// The flags that say where and how a job runs, shared by every command that launches one.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "apps/launcher/host_flags.hpp"
#include "stretto/launch/job.hpp"

namespace CLI {
class App;
}

namespace stretto::detail::inline apps {

/// Set to 1 for every rank if the launcher's standard output is a terminal, and else to 0. A rank's
/// own output is always a pipe.
constexpr const char* terminal_variable = "STRETTO_TERMINAL";

struct LaunchFlags {
  /// 0 means one for each slot.
  int ranks = 0;
  std::vector<std::string> variables;
  int threads = 0;
  double heartbeat_timeout_seconds = 10;
  double stall_timeout_seconds = 600;
  std::vector<std::string> faults;
  bool dry_run = false;
  std::string log_folder;
  HostFlags hosts;
  int max_restarts = 0;
  /// 0 means all.
  int min_ranks = 0;
  std::string snapshot_every = "auto";
  std::string events_file;
  bool share_gpus = false;
  bool bind_numa = false;
  /// 0 for a job that is not elastic.
  int most_ranks = 0;
  bool detach = false;
  /// Only `stretto run` takes these.
  std::vector<std::string> independent;
  bool restarts_cold = false;
};

struct Program {
  /// The program, then its arguments.
  std::vector<std::string> arguments;
  /// Used unless --log-dir is given.
  std::filesystem::path log_folder;
  /// See Job::built_in.
  bool built_in = false;
  /// See Job::takes_gpus.
  bool takes_gpus = true;
  /// See Job::rank_multiple.
  int rank_multiple = 1;
  /// Used unless --events is given.
  std::filesystem::path events_file;
  /// See Command::local_rank_flag.
  std::string local_rank_flag;
};

/// `flags` must outlive the parse. What it holds now are the defaults.
void add_launch_flags(CLI::App& command, LaunchFlags& flags);
/// Those of the commands whose jobs may last long.
void add_long_job_flags(CLI::App& command, LaunchFlags& flags);

/// Throws UsageError.
Job make_job(const LaunchFlags& flags, Program program);

/// Runs the job to its end, or prints its layout under --dry-run. Returns the exit status, having
/// printed the report of any failure.
int launch_job(const LaunchFlags& flags, Program program);

/// A program that is installed beside the running one. Throws if it is missing.
std::filesystem::path sibling_program(const std::string& name);

}  // namespace stretto::detail::inline apps
