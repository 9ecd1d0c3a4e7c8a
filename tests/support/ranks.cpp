#include "tests/support/ranks.hpp"

#include <cstdlib>

#include <fmt/format.h>

#include "tests/gpu/double/control.hpp"

namespace stretto::testing {
namespace {

// The timeouts are long because the machine may be busy with other tests.
Job cpu_job(int count) {
  return {.ranks = count,
          .heartbeat_timeout = std::chrono::minutes(2),
          .flags = {"--threads", "1", "--stall-timeout", "120"}};
}

Job chosen_job(int count) {
  return std::getenv("STRETTO_TEST_GPU") ? gpu_job(count) : cpu_job(count);
}

void expect_success(const Job& job, const Body& body) {
  const Report report = launch(job, body);
  EXPECT_EQ(report.status, 0) << "on " << job.ranks << " ranks:\n" << report.output;
}

}  // namespace

Job gpu_job(int count) {
  const std::filesystem::path tests = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  Job job = cpu_job(count);
  job.device = DeviceChoice::cuda;
  job.flags.insert(job.flags.end(),
                   {"-x", "LD_PRELOAD=" + (tests / "gpu/double/libgpu_double_torch.so").native(),
                    "-x", fmt::format("{}={}", gpu_double::folder_variable, folder().native())});
  return job;
}

void on_ranks(int count, const Body& body) { expect_success(chosen_job(count), body); }
void on_gpu_ranks(int count, const Body& body) { expect_success(gpu_job(count), body); }

void fails_on_ranks(int count, const ::testing::Matcher<std::string>& output, const Body& body) {
  const Report report = launch(chosen_job(count), body);
  EXPECT_THAT(report.status, ::testing::AnyOf(1, 2)) << report.output;
  EXPECT_THAT(report.output, output) << "on " << count << " ranks";
}

}  // namespace stretto::testing
