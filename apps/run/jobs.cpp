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
#include "apps/launcher/job_search.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr auto between_looks = std::chrono::milliseconds(50);
/// `attach` begins with at most this much of the earlier output.
constexpr std::uintmax_t earlier_bytes = 16 << 10;

constexpr auto between_searches = std::chrono::milliseconds(500);

struct JobFlags {
  std::string name;
  /// Another host has forwarded the command, so it goes no further.
  bool is_here = false;
  bool probes = false;

  Sighting search(const DetachedJob& job) const {
    return is_here ? Sighting::here(job) : search_for(job);
  }
};

std::shared_ptr<JobFlags> add_job_flags(CLI::App& command, bool is_required) {
  auto flags = std::make_shared<JobFlags>();
  command.add_option("JOB", flags->name, "The name that --detach has printed")
      ->required(is_required);
  command.add_flag("--here", flags->is_here)->group("");
  return flags;
}

void print_state(const DetachedJob& job, const Sighting& seen) {
  using enum Sighting::Kind;
  fmt::print("{}: {}\n", job.name(),
             seen.status                ? fmt::format("ended with status {}", *seen.status)
             : seen.kind == coordinator ? "running"
             : seen.kind == agent       ? "looking for a coordinator"
                                        : "lost: none of its hosts that answer runs it");
}

/// Calls `act` for each coordinator that the job has from now on, until it has ended. Agents give
/// up their search for one, so this has an end if `act` has.
Sighting until_ended(const DetachedJob& job, const JobFlags& flags, bool acts_after_the_end,
                     const std::function<void(const Sighting&)>& act) {
  int brief_tries = 0;
  for (std::optional<Sighting> last;;) {
    const Sighting seen = flags.search(job);
    const bool is_seen_off = last && last->host == seen.host;
    if (seen.is_at_source() && (!seen.status || (acts_after_the_end && !is_seen_off))) {
      const auto began = std::chrono::steady_clock::now();
      act(last.emplace(seen));
      const bool was_brief = std::chrono::steady_clock::now() - began < std::chrono::seconds(5);
      constexpr int most_brief_tries = 5;
      brief_tries = was_brief && is_seen_off ? brief_tries + 1 : 0;
      if (brief_tries == most_brief_tries) throw Error("the job's coordinator takes no command");
      if (!seen.status) continue;
    }
    if (seen.kind != Sighting::Kind::agent || flags.is_here) return seen;
    std::this_thread::sleep_for(between_searches);
  }
}

/// `output` stays open for a later coordinator on this host.
void follow_output(const DetachedJob& job, std::ifstream& output) {
  if (!output.is_open()) {
    output.open(job.output_file(), std::ios::binary);
    if (const auto size = std::filesystem::file_size(job.output_file()); size > earlier_bytes)
      output.seekg(static_cast<std::streamoff>(size - earlier_bytes)).ignore(earlier_bytes, '\n');
  }
  for (bool is_running = true; is_running; std::this_thread::sleep_for(between_looks)) {
    is_running = job.coordinator().has_value();
    std::cout << output.rdbuf();
    std::cout.clear();
    std::cout.flush();
  }
}

// The coordinator gives the ranks until the stall timeout, and so this wait has an end.
void stop_here(const DetachedJob& job) {
  const std::optional<pid_t> coordinator = job.coordinator();
  if (!coordinator) return;
  // The holder of a lock has no id if it is in another container.
  if (*coordinator <= 0) throw UsageError("the job runs in another container: stop it from there");
  if (kill(*coordinator, SIGTERM) != 0 && errno != ESRCH)
    throw Error("cannot stop the job: " + last_system_error());
  kill(*coordinator, SIGCONT);
  while (job.coordinator() == coordinator) std::this_thread::sleep_for(between_looks);
}

}  // namespace

Action define_status(CLI::App& command) {
  command.footer(
      "Without a name, it lists your jobs that have been on this host.\n"
      "Example: stretto status job-Ab12Cd");
  const std::shared_ptr<JobFlags> flags = add_job_flags(command, /*is_required=*/false);
  command.add_flag("--probe", flags->probes)->group("");
  return [flags] {
    if (flags->name.empty()) {
      for (const DetachedJob& job : DetachedJob::all()) {
        const Sighting seen = Sighting::here(job);
        if (seen.kind > Sighting::Kind::agent) {
          print_state(job, seen);
        } else {
          fmt::print("{0}: not coordinated from here; see `stretto status {0}`\n", job.name());
        }
      }
      return 0;
    }
    const DetachedJob job = DetachedJob::named(flags->name);
    if (flags->probes) return fmt::print("{}", Sighting::here(job).line()), 0;
    const Sighting seen = flags->search(job);
    if (seen.is_at_source() && seen.host) return forward(job, *seen.host, "status"), 0;
    print_state(job, seen);
    if (!seen.is_at_source()) return 0;
    fmt::print("coordinator: {}\noutput: {}\n", host_name(), job.output_file().native());
    std::cout << std::ifstream(job.status_file()).rdbuf();
    return 0;
  };
}

Action define_attach(CLI::App& command) {
  command.footer(
      "It exits with the job's status. Ctrl-C leaves the job running.\nExample: stretto attach "
      "job-Ab12Cd");
  return [flags = add_job_flags(command, /*is_required=*/true)] {
    const DetachedJob job = DetachedJob::named(flags->name);
    std::ifstream output;
    const Sighting end = until_ended(job, *flags, true, [&](const Sighting& seen) {
      seen.host ? forward(job, *seen.host, "attach") : follow_output(job, output);
    });
    if (!end.status && !flags->is_here) print_state(job, end);
    return end.status.value_or(1);
  };
}

Action define_stop(CLI::App& command) {
  command.footer(
      "The job saves, as on SIGTERM. The command returns once it has ended.\nExample: stretto stop "
      "job-Ab12Cd");
  return [flags = add_job_flags(command, /*is_required=*/true)] {
    const DetachedJob job = DetachedJob::named(flags->name);
    const Sighting end = until_ended(job, *flags, false, [&](const Sighting& seen) {
      seen.host ? forward(job, *seen.host, "stop") : stop_here(job);
    });
    if (!flags->is_here) print_state(job, end);
    return end.status ? 0 : 1;
  };
}

}  // namespace stretto::detail::inline apps
