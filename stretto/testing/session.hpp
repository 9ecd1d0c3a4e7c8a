// What one test shares with the ranks that run it again: a private folder, with a folder in it for
// each of the test's jobs. It lasts until the test ends.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace stretto::detail::inline test_jobs {

/// In a rank, holds the folder of its job.
constexpr const char* test_job_variable = "STRETTO_TEST_JOB";

class TestSession {
 public:
  /// Throws UsageError outside a test.
  static TestSession& current();
  ~TestSession();

  /// As --gtest_filter takes it.
  const std::string& test_name() const { return test_name_; }
  /// The folder of the job that this process is a rank of. Nothing in the test's own process.
  const std::optional<std::filesystem::path>& own_job() const { return own_job_; }
  std::filesystem::path user_folder() const { return root_ / "files"; }
  /// The folder of the test's next job, which may not exist yet.
  std::filesystem::path next_job() { return root_ / ("job-" + std::to_string(jobs_++)); }

  /// The seed of the test's jobs: STRETTO_SEED, or else a random one, until use_seed() is called.
  std::uint64_t seed();
  void use_seed(std::uint64_t seed) { seed_ = seed; }
  /// Prints the seed that replays a failure, once for each seed.
  void note_failure();

 private:
  explicit TestSession(std::string test_name);

  std::string test_name_;
  std::optional<std::filesystem::path> own_job_;
  std::filesystem::path root_;
  int jobs_ = 0;
  std::optional<std::uint64_t> seed_;
  std::optional<std::uint64_t> named_seed_;
};

/// In a rank: from now on its failed expectations are noted in the job's folder, at once, since the
/// rank may be killed at any time.
void forward_failures(const std::filesystem::path& job);
/// Fails the test with each failure that the ranks have noted. Returns false if no rank has called
/// forward_failures().
bool raise_failures(const std::filesystem::path& job);

}  // namespace stretto::detail::inline test_jobs
