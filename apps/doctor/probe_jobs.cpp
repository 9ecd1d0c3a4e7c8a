#include "apps/doctor/probe_jobs.hpp"

#include <sstream>

#include <fmt/format.h>
#include <sys/prctl.h>

#include "apps/doctor/facts.hpp"
#include "apps/doctor/transcript.hpp"
#include "apps/launcher/launcher.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/process/children.hpp"
#include "stretto/launch/process/signals.hpp"

namespace stretto::detail::inline apps {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::size_t most_at_once = 128;
// How long a probe may take beyond the start timeout. It hangs where a driver or a file system
// does.
constexpr Duration time_limit = 60s;
// The exit status of a launcher that could not start its job. No probe exits with it.
constexpr int not_launched = 125;

struct Running {
  std::size_t index = 0;
  Clock::time_point deadline;
  bool is_overdue = false;
  Transcript out;
  Transcript err;
};

pid_t start(const Job& job, const Running& probe_job) {
  const pid_t child = fork();
  if (child < 0) throw Error("cannot start a process: " + last_system_error());
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(probe_job.out.number(), STDOUT_FILENO);
  dup2(probe_job.err.number(), STDERR_FILENO);
  try {
    _exit(run_job({job, {.arguments = {running_program(), "agent"}}}));
  } catch (const std::exception& error) {
    write_all(STDERR_FILENO, error.what());
    _exit(not_launched);
  }
}

// The launcher's report is the last line of the output, but comes first in the result.
std::string failure_of(const Running& probe_job) {
  if (probe_job.is_overdue)
    return fmt::format("it did not finish in {:g} s", to_seconds(time_limit));
  std::string said;
  std::string report = "its launcher failed";
  std::istringstream lines(probe_job.err.text());
  for (std::string line; std::getline(lines, line);) {
    constexpr std::string_view prefix = "stretto: ";
    if (line.starts_with(prefix)) {
      report = line.substr(prefix.size());
    } else if (said.empty()) {
      said = ": " + line;
    }
  }
  return one_line(report + said);
}

}  // namespace

std::vector<ProbeJob> run_probe_jobs(const std::vector<Job>& jobs) {
  std::vector<int> numbers = stop_signals();
  numbers.push_back(SIGCHLD);
  const sigset_t signals = block_signals(numbers);
  // Launchers cannot share a port.
  const std::size_t at_once = !jobs.empty() && jobs[0].launch_options.port != 0 ? 1 : most_at_once;

  std::vector<ProbeJob> probe_jobs(jobs.size());
  std::map<pid_t, Running> running;
  std::optional<Interrupted> interrupted;
  std::optional<std::string> refusal;
  for (std::size_t next = 0; (next < jobs.size() && !interrupted) || !running.empty();) {
    for (; next < jobs.size() && running.size() < at_once && !interrupted; ++next) {
      Running probe_job{next, Clock::now() + jobs[next].launch_options.start_timeout + time_limit};
      const pid_t launcher = start(jobs[next], probe_job);
      running.emplace(launcher, std::move(probe_job));
    }
    const timespec second{.tv_sec = 1};
    const int number = sigtimedwait(&signals, nullptr, &second);
    if (number > 0 && number != SIGCHLD) interrupted = {number};
    while (const std::optional<Reaped> ended = reap(-1)) {
      const auto done = running.extract(ended->process);
      if (!done) continue;
      if (ended->exit.status == not_launched) refusal = done.mapped().err.text();
      const bool failed = ended->exit.status != 0 || ended->exit.signal != 0;
      probe_jobs[done.mapped().index] = {done.mapped().out.text(),
                                         failed ? failure_of(done.mapped()) : ""};
    }
    for (auto& [launcher, probe_job] : running) {
      probe_job.is_overdue = Clock::now() > probe_job.deadline;
      if (probe_job.is_overdue || interrupted) kill(launcher, SIGTERM);
    }
  }
  if (interrupted) throw Interrupted(*interrupted);
  if (refusal) throw UsageError(*refusal);
  return probe_jobs;
}

}  // namespace stretto::detail::inline apps
