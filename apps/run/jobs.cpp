// `stretto status`, `attach` and `stop`, for the jobs that --detach has started.
#include <algorithm>
#include <csignal>
#include <fstream>
#include <iostream>
#include <memory>
#include <thread>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "apps/cli/commands.hpp"
#include "apps/launcher/detached_job.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr auto between_looks = std::chrono::milliseconds(50);
/// `attach` begins with at most this much of the earlier output.
constexpr std::uintmax_t earlier_bytes = 16 << 10;

std::shared_ptr<std::string> add_job_name(CLI::App& command, bool is_required) {
  auto name = std::make_shared<std::string>();
  command.add_option("JOB", *name, "The name that --detach has printed")->required(is_required);
  return name;
}

void print_state(const DetachedJob& job) {
  const bool is_running = job.launcher().has_value();
  const std::optional<int> status = job.exit_status();
  fmt::print("{}: {}\n", job.name(),
             is_running ? "running"
             : status   ? fmt::format("ended with status {}", *status)
                        : "ended, as its launcher was lost");
}

}  // namespace

Action define_status(CLI::App& command) {
  command.footer(
      "Without a name, it lists your jobs on this host.\nExample: stretto status job-Ab12Cd");
  return [name = add_job_name(command, /*is_required=*/false)] {
    if (name->empty()) {
      std::ranges::for_each(DetachedJob::all(), print_state);
      return 0;
    }
    const DetachedJob job = DetachedJob::named(*name);
    print_state(job);
    fmt::print("output: {}\n", job.output_file().native());
    std::cout << std::ifstream(job.status_file()).rdbuf();
    return 0;
  };
}

Action define_attach(CLI::App& command) {
  command.footer(
      "It exits with the job's status. Ctrl-C leaves the job running.\nExample: stretto attach "
      "job-Ab12Cd");
  return [name = add_job_name(command, /*is_required=*/true)] {
    const DetachedJob job = DetachedJob::named(*name);
    std::ifstream output(job.output_file(), std::ios::binary);
    if (const auto size = std::filesystem::file_size(job.output_file()); size > earlier_bytes) {
      output.seekg(static_cast<std::streamoff>(size - earlier_bytes)).ignore(earlier_bytes, '\n');
    }
    for (bool is_running = true; is_running; std::this_thread::sleep_for(between_looks)) {
      is_running = job.launcher().has_value();
      std::cout << output.rdbuf();
      std::cout.clear();
      std::cout.flush();
    }
    return job.exit_status().value_or(1);
  };
}

// The launcher gives the ranks until the stall timeout, and so this wait has an end.
Action define_stop(CLI::App& command) {
  command.footer(
      "The job saves, as on SIGTERM. The command returns once it has ended.\nExample: stretto stop "
      "job-Ab12Cd");
  return [name = add_job_name(command, /*is_required=*/true)] {
    const DetachedJob job = DetachedJob::named(*name);
    if (const std::optional<pid_t> launcher = job.launcher()) {
      // The holder of a lock has no id if it is in another container.
      if (*launcher <= 0) throw UsageError("the job runs in another container: stop it from there");
      if (kill(*launcher, SIGTERM) != 0 && errno != ESRCH)
        throw Error("cannot stop the job: " + last_system_error());
      kill(*launcher, SIGCONT);
    }
    while (job.launcher()) std::this_thread::sleep_for(between_looks);
    print_state(job);
    return 0;
  };
}

}  // namespace stretto::detail::inline apps
