// Test jobs on real processes, through the `stretto` command and its --events file.
#include <csignal>
#include <fstream>
#include <sstream>

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stretto/actors/faults/parse.hpp"
#include "stretto/launch/exit_status.hpp"
#include "stretto/launch/process/children.hpp"
#include "stretto/runtime/threads.hpp"
#include "stretto/tensors/world.hpp"
#include "stretto/testing/reports.hpp"
#include "stretto/testing/session.hpp"

namespace stretto::detail::inline test_jobs {

/// Each program that links stretto::testing compiles its own: see cmake/command_path.cmake.
const char* command_path();

namespace {

namespace fs = std::filesystem;
using Arguments = std::vector<std::string>;

// Called as `CMD HOST COMMAND`, it runs the command here.
constexpr const char* local_shell = R"(sh -c 'exec sh -c "exec $1"')";

std::string read_whole(const fs::path& file) {
  std::ostringstream text;
  text << std::ifstream(file, std::ios::binary).rdbuf();
  return text.str();
}

Arguments launch_arguments(const testing::Job& job, const fs::path& events) {
  Arguments hosts;
  for (const Host& host : hosts_of(job))
    hosts.push_back(fmt::format("{}:{}", host.name, host.ranks));
  Arguments arguments{command_path(), "run"};
  const auto add = [&](const char* flag, const auto& value) {
    arguments.insert(arguments.end(), {flag, fmt::to_string(value)});
  };
  add("--hosts", fmt::join(hosts, ","));
  add("--rsh", local_shell);
  add("--address", "127.0.0.1");
  add("--events", events.string());
  add("--max-restarts", job.max_restarts);
  add("--heartbeat-timeout", to_seconds(job.heartbeat_timeout));
  // Or it may be among the job's flags.
  if (job.stall_timeout != testing::Job().stall_timeout)
    add("--stall-timeout", to_seconds(job.stall_timeout));
  if (!job.independent.empty()) add("--independent", fmt::join(job.independent, ","));
  if (job.min_ranks != 0) add("--min-ranks", job.min_ranks);
  for (const std::string& spec : job.faults) add("--fault", spec);
  arguments.insert(arguments.end(), job.flags.begin(), job.flags.end());
  return arguments;
}

// If the test's process dies, the job ends with it.
int execute(const Arguments& arguments, const fs::path& output) {
  const Descriptor null = open_null();
  const Descriptor file(open(output.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600),
                        "keep the job's output");
  const pid_t process =
      spawn({arguments, {{seed_variable, std::to_string(TestSession::current().seed())}}},
            {{null.number(), file.number(), file.number()}, SIGKILL});
  int status = 0;
  if (TEMP_FAILURE_RETRY(waitpid(process, &status, 0)) < 0) {
    throw Error("cannot wait for the job: " + last_system_error());
  }
  return WIFSIGNALED(status) ? status_of_signal(WTERMSIG(status)) : WEXITSTATUS(status);
}

testing::Report launch_in(const fs::path& folder, const testing::Job& job,
                          const Arguments& command) {
  if (TestSession::current().own_job()) {
    return wire::decode<testing::Report>({.bytes = read_whole(folder / "report")});
  }
  fs::create_directory(folder);
  Arguments arguments = launch_arguments(job, folder / "events.jsonl");
  arguments.emplace_back("--");
  arguments.insert(arguments.end(), command.begin(), command.end());
  const int status = execute(arguments, folder / "output");
  std::ifstream events(folder / "events.jsonl");
  testing::Report report = make_report(job, status, read_whole(folder / "output"), events);
  std::ofstream(folder / "report", std::ios::binary) << wire::encode(report).bytes;
  return report;
}

}  // namespace
}  // namespace stretto::detail::inline test_jobs

namespace stretto::testing {

using detail::TestSession;

Report launch(const Job& job, const std::vector<std::string>& command) {
  return detail::launch_in(TestSession::current().next_job(), job, command);
}

Report launch(const Job& job, const std::function<void(World&)>& body) {
  TestSession& session = TestSession::current();
  const std::filesystem::path folder = session.next_job();
  if (folder == session.own_job()) {
    detail::forward_failures(folder);
    const int status = run(body, {.device = job.device});
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(status);
  }
  Job again = job;
  again.flags.insert(again.flags.end(),
                     {"-x", fmt::format("{}={}", detail::test_job_variable, folder.string()), "-x",
                      "GTEST_TOTAL_SHARDS=1", "-x", "GTEST_SHARD_INDEX=0"});
  Report report = detail::launch_in(
      folder, again,
      {std::filesystem::read_symlink("/proc/self/exe"), "--gtest_brief=1",
       "--gtest_also_run_disabled_tests", "--gtest_filter=" + session.test_name()});
  if (!session.own_job() && !detail::raise_failures(folder)) {
    ADD_FAILURE() << "no rank came as far as this call of launch(); the job printed:\n"
                  << report.output;
  }
  return report;
}

void for_each_seed(std::uint64_t count, const std::function<void(std::uint64_t)>& body) {
  const std::optional<std::uint64_t> given = detail::given_seed();
  const std::uint64_t first = given.value_or(0);
  for (std::uint64_t index = 0; index < (given ? 1 : count) && !::testing::Test::HasFailure();
       ++index) {
    TestSession::current().use_seed(first + index);
    body(first + index);
  }
}

void sleep_for(Duration delay) { detail::sleep_for(delay); }

std::filesystem::path folder() { return TestSession::current().user_folder(); }

}  // namespace stretto::testing
