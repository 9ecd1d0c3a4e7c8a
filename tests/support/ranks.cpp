#include "tests/support/ranks.hpp"

#include <array>
#include <cstdlib>
#include <filesystem>

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

namespace stretto::testing {
namespace {

constexpr const char* job_variable = "STRETTO_TEST_JOB";

struct Outcome {
  int status = -1;
  std::string output;
};

std::string current_test() {
  const auto& test = *::testing::UnitTest::GetInstance()->current_test_info();
  return fmt::format("{}.{}", test.test_suite_name(), test.name());
}

Outcome execute(std::vector<std::string> words) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  std::array<int, 2> ends{};
  EXPECT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {1, 2}) posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
  pid_t process = 0;
  const int error =
      posix_spawn(&process, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);

  Outcome outcome;
  std::array<char, 4096> chunk{};
  for (ssize_t got = 0; (got = read(ends[0], chunk.data(), chunk.size())) > 0;) {
    outcome.output.append(chunk.data(), got);
  }
  close(ends[0]);
  if (error != 0) return {.output = fmt::format("cannot start {}: build it first", words[0])};
  int status = 0;
  waitpid(process, &status, 0);
  if (WIFEXITED(status)) outcome.status = WEXITSTATUS(status);
  return outcome;
}

// In a rank it returns nothing for the test's earlier jobs, and does not return from its own.
std::optional<Outcome> run_job(int count, const Body& body) {
  static std::map<std::string, int> jobs_by_test;
  const char* wanted = std::getenv(job_variable);
  const std::string job = std::to_string(jobs_by_test[current_test()]++);
  if (!wanted) {
    return execute({STRETTO_COMMAND,
                    "run",
                    "-n",
                    std::to_string(count),
                    "--threads",
                    "1",
                    "--stall-timeout",
                    "120",
                    "--heartbeat-timeout",
                    "120",
                    "-x",
                    fmt::format("{}={}", job_variable, job),
                    "-x",
                    "GTEST_TOTAL_SHARDS=1",
                    "-x",
                    "GTEST_SHARD_INDEX=0",
                    "--",
                    std::filesystem::read_symlink("/proc/self/exe"),
                    "--gtest_brief=1",
                    "--gtest_filter=" + current_test()});
  }
  if (job != wanted) return std::nullopt;
  const int status = run(body, {.device = DeviceChoice::cpu});
  static_cast<void>(std::fflush(nullptr));
  constexpr int failed_expectation = 3;
  std::_Exit(::testing::Test::HasFailure() ? failed_expectation : status);
}

}  // namespace

void on_ranks(int count, const Body& body) {
  if (const auto outcome = run_job(count, body)) {
    EXPECT_EQ(outcome->status, 0) << "on " << count << " ranks:\n" << outcome->output;
  }
}

void fails_on_ranks(int count, const ::testing::Matcher<std::string>& output, const Body& body) {
  if (const auto outcome = run_job(count, body)) {
    EXPECT_THAT(outcome->status, ::testing::AnyOf(1, 2)) << outcome->output;
    EXPECT_THAT(outcome->output, output) << "on " << count << " ranks";
  }
}

}  // namespace stretto::testing
