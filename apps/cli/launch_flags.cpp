#include "apps/cli/launch_flags.hpp"

#include <charconv>
#include <cstdlib>
#include <random>

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <unistd.h>

#include "apps/launcher/launcher.hpp"
#include "stretto/actors/faults/parse.hpp"
#include "stretto/actors/rank_map.hpp"
#include "stretto/launch/hosts/host_names.hpp"
#include "stretto/launch/hosts/host_setup.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/hosts/selection.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/transports/cuda/settings.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr int max_threads = 4096;
constexpr int elastic_restarts = 3;
constexpr int max_count = 1'000'000'000;

template <class T>
CLI::Validator between(T least, T most, const char* what) {
  const auto check = [=](const std::string& text) {
    T value{};
    // CLI11 would read "010" as 8.
    const bool is_octal = std::is_integral_v<T> && text.size() > 1 && text.front() == '0';
    const bool fits =
        !is_octal && CLI::detail::lexical_cast(text, value) && value >= least && value <= most;
    return fits ? "" : fmt::format("{:?} is not {} from {} to {}", text, what, least, most);
  };
  return CLI::Validator(check, "");
}

Duration from_seconds(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

std::pair<std::string, std::string> parse_variable(const std::string& text) {
  const std::size_t equals = text.find('=');
  const std::string name = text.substr(0, equals);
  if (name.empty()) throw UsageError(fmt::format("-x {:?} names no variable", text));
  if (equals != std::string::npos) return {name, text.substr(equals + 1)};
  const char* value = std::getenv(name.c_str());
  if (value == nullptr) {
    throw UsageError(fmt::format("-x {:?}: it is not set; set it, or write -x NAME=VALUE", name));
  }
  return {name, value};
}

/// What the user has asked of OpenMP, or 0.
int inherited_threads(const Command& command) {
  const auto passed = command.variables.find("OMP_NUM_THREADS");
  const char* value =
      passed != command.variables.end() ? passed->second.c_str() : std::getenv("OMP_NUM_THREADS");
  const std::string_view text = value != nullptr ? value : "";
  int threads = 0;
  std::from_chars(text.data(), text.data() + text.size(), threads);
  return std::max(threads, 0);
}

std::optional<std::int64_t> parse_snapshot_every(const std::string& text) {
  if (text == "off") return std::nullopt;
  if (text == "auto") return 0;
  int steps = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, steps).ptr != end || steps < 1 || steps > max_count) {
    throw UsageError(fmt::format("--snapshot-every: {:?} is not auto, off or a number from 1 to {}",
                                 text, max_count));
  }
  return steps;
}

void plan_recovery(Job& job, const LaunchFlags& flags, std::vector<Host> offered) {
  job.max_restarts = flags.max_restarts;
  job.min_ranks = flags.min_ranks;
  job.most_ranks = flags.most_ranks;
  if (job.is_elastic() && job.max_restarts == 0) job.max_restarts = elastic_restarts;
  if (job.is_elastic() && job.min_ranks == 0) job.min_ranks = 1;
  if (const int ranks = count_ranks(job.hosts); job.min_ranks > ranks) {
    throw UsageError(
        fmt::format("--min-ranks is {}, and the job starts with only {}", job.min_ranks, ranks));
  }
  for (const std::string& list : flags.independent) {
    for (const std::string_view rank : split_list(list, ',')) {
      job.independent.insert(
          parse_number(rank, 0, count_ranks(job.hosts) - 1, "a rank of --independent"));
    }
  }
  if (!job.independent.empty() && job.min_ranks > 0) {
    throw UsageError(
        "--independent names ranks by number, so it cannot go with --min-ranks or --max-ranks");
  }
  job.is_detached = flags.detach;
  if (job.is_detached && job.min_ranks == 0 && job.independent.empty()) job.min_ranks = 1;
  job.command.restarts_warm = !flags.restarts_cold;
  if (job.may_restart()) job.offered = std::move(offered);
  job.snapshot_every = parse_snapshot_every(flags.snapshot_every);
  if (!flags.events_file.empty()) job.events_file = flags.events_file;
}

/// 0 means one for each slot.
int first_ranks(const LaunchFlags& flags, const std::vector<Host>& offered, int multiple) {
  if (flags.most_ranks == 0) return flags.ranks;
  if (flags.hosts.hostfile.empty() && flags.hosts.list.empty())
    throw UsageError("--max-ranks needs --hostfile or --hosts");
  if (flags.ranks > 0)
    throw UsageError("-n cannot go with --max-ranks, which takes what the hosts offer");
  const int ranks = std::min(flags.most_ranks, count_ranks(offered));
  return ranks < multiple ? ranks : ranks - (ranks % multiple);
}

// A dumb terminal, such as an editor's, does not count, since it cannot redraw a line.
bool prints_to_terminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

}  // namespace

void add_launch_flags(CLI::App& command, LaunchFlags& flags) {
  const auto add = [&](const char* name, auto& value, const char* type, const std::string& help) {
    return command.add_option(name, value, help)->type_name(type)->group("Launching");
  };
  const CLI::Validator seconds = between(0.1, 1e7, "a number of seconds");

  add("-n,--ranks", flags.ranks, "N",
      fmt::format("Ranks in all ({})",
                  flags.ranks > 0 ? std::to_string(flags.ranks)
                                  : "every slot of the hosts, else one per visible GPU, else 1"))
      ->check(between(1, max_ranks, "a whole number"));
  HostFlags& hosts = flags.hosts;
  CLI::Option* hostfile =
      add("--hostfile", hosts.hostfile, "FILE", "The hosts, with lines such as \"node1 slots=8\"");
  add("--hosts", hosts.list, "LIST", "The hosts, as in a:2,b[01-04]:8")->excludes(hostfile);
  add("--include", hosts.include, "SPEC", "Use only these hosts and slots, as in a@b:0,2");
  add("--exclude", hosts.exclude, "SPEC", "Leave out these hosts and slots");
  add("--rsh", hosts.remote_shell, "CMD", "The remote shell, called as CMD HOST COMMAND (ssh)");
  add("--command-prefix", hosts.prefix, "CMD",
      "Run each host's agent under this, as in a container");
  add("--address", hosts.address, "IP",
      "This host's address on the network that the job should use");
  add("--port", hosts.port, "N", "The port that hosts connect to here (any free one)")
      ->check(between(1, UINT16_MAX, "a port"));
  add("--start-timeout", hosts.start_timeout_seconds, "SECONDS",
      "How long a host may take to start its agent (12)")
      ->check(seconds);
  // An unset variable in a script must not turn into a quiet run on one host.
  for (const char* name : {"--hostfile", "--hosts", "--include", "--rsh"}) {
    command.get_option(name)->check(
        [](const std::string& text) { return text.empty() ? "its value is empty" : ""; });
  }
  add("-x", flags.variables, "NAME[=VALUE]", "Pass a variable to every rank; repeatable")
      ->allow_extra_args(false);
  add("--threads", flags.threads, "N", "Compute threads per rank (the cores, divided among ranks)")
      ->check(between(1, max_threads, "a whole number"));
  add("--heartbeat-timeout", flags.heartbeat_timeout_seconds, "SECONDS",
      "Silence after which a rank or host counts as lost (10)")
      ->check(seconds);
  add("--stall-timeout", flags.stall_timeout_seconds, "SECONDS",
      "How long ranks wait for one that is alive but does not join them (600)")
      ->check(seconds);
  add("--fault", flags.faults, "SPEC", "Inject a fault, as in kill:rank=1,step=7; repeatable")
      ->allow_extra_args(false);
  add("--max-restarts", flags.max_restarts, "K",
      fmt::format("Restart after a failure, up to K times in a row without progress ({})",
                  flags.max_restarts))
      ->check(between(0, max_count, "a whole number"));
  add("--min-ranks", flags.min_ranks, "M", "With a host lost and no spare, go on with as few (all)")
      ->check(between(1, max_ranks, "a whole number"));
  add("--snapshot-every", flags.snapshot_every, "auto|N|off",
      "Steps between the snapshots in memory that a restart goes on from (auto)");
  add("--events", flags.events_file, "FILE", "Append failures, restarts and stops, as JSON lines");
  add("--log-dir", flags.log_folder, "DIR", "Also append each rank's output to DIR/rank-N.log");
  command
      .add_flag("--share-gpus", flags.share_gpus, "Allow more ranks than GPUs; slow, for trials")
      ->group("Launching");
  command.add_flag("--bind-numa", flags.bind_numa, "Keep each rank on the cores next to its GPU")
      ->group("Launching");
  command
      .add_flag("--dry-run", flags.dry_run, "Start nothing; print RANK HOST LOCAL_RANK per rank")
      ->group("Launching");
}

void add_long_job_flags(CLI::App& command, LaunchFlags& flags) {
  command
      .add_option("--max-ranks", flags.most_ranks,
                  "Follow the hostfile as it is edited, and take lost hosts back, up to N ranks")
      ->type_name("N")
      ->check(between(1, max_ranks, "a whole number"))
      ->group("Launching");
  command
      .add_flag("--detach", flags.detach,
                "Print the job's name, and have it outlive this terminal and any one host")
      ->group("Launching");
}

Job make_job(const LaunchFlags& flags, Program program) {
  std::vector<Host> offered = choose_hosts(flags.hosts, flags.ranks);
  const int ranks = first_ranks(flags, offered, program.rank_multiple);
  Job job{.command = {.arguments = std::move(program.arguments),
                      .local_rank_flag = program.local_rank_flag},
          .hosts = ranks > 0 ? fill_hosts(offered, ranks) : offered,
          .heartbeat_timeout = from_seconds(flags.heartbeat_timeout_seconds),
          .stall_timeout = from_seconds(flags.stall_timeout_seconds),
          .log_folder = std::move(program.log_folder),
          .built_in = program.built_in,
          .launch_options = make_launch_options(flags.hosts),
          .takes_gpus = program.takes_gpus && !flags.share_gpus,
          .rank_multiple = program.rank_multiple,
          .events_file = std::move(program.events_file)};
  plan_recovery(job, flags, std::move(offered));
  if (flags.hosts.start_timeout_seconds) {
    job.launch_options.start_timeout = from_seconds(*flags.hosts.start_timeout_seconds);
  }
  if (!flags.log_folder.empty()) job.log_folder = flags.log_folder;
  job.command.variables[terminal_variable] = prints_to_terminal() && !flags.detach ? "1" : "0";
  if (flags.share_gpus) job.command.variables[share_gpus_variable] = "1";
  if (flags.bind_numa) job.command.variables[bind_numa_variable] = "1";
  for (const std::string& text : flags.variables) {
    auto [name, value] = parse_variable(text);
    job.command.variables[name] = std::move(value);
  }
  job.faults = parse_faults(flags.faults, job.hosts, given_seed().value_or(std::random_device()()));
  if (!job.is_local()) share_environment(job);
  job.threads = flags.threads > 0 ? flags.threads : inherited_threads(job.command);
  return job;
}

int launch_job(const LaunchFlags& flags, Program program) {
  Job job = make_job(flags, std::move(program));
  if (!flags.dry_run) {
    JobPlan plan{std::move(job), {.arguments = {running_program(), "agent"}}};
    if (plan.job.is_elastic() && std::filesystem::is_regular_file(flags.hosts.hostfile))
      plan.followed = flags.hosts;
    return run_job(std::move(plan));
  }
  for (const Host& host : job.hosts) {
    if (host.access == Access::direct) choose_devices(job, host, own_host_variables());
  }
  const RankMap rank_map(job.hosts);
  for (Rank rank = 0; rank < rank_map.size(); ++rank) {
    fmt::print("{} {} {}\n", rank, job.hosts[rank_map.host_of(rank)].name,
               rank_map.position(rank).local_rank);
  }
  return 0;
}

std::filesystem::path sibling_program(const std::string& name) {
  std::filesystem::path path = running_program().parent_path() / name;
  if (access(path.c_str(), X_OK) != 0) {
    throw Error(fmt::format("{:?} is missing; it belongs beside stretto", path.string()));
  }
  return path;
}

}  // namespace stretto::detail::inline apps
