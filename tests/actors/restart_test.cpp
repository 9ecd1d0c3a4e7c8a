#include <fstream>

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include "stretto/actors/coordinator/host_pool.hpp"
#include "stretto/actors/coordinator/retries.hpp"
#include "stretto/launch/console/events.hpp"
#include "stretto/launch/hosts/hostfile.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/hosts/selection.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

std::string after_losing(const std::vector<int>& lost, std::string_view hosts, int ranks,
                         int min_ranks = 0, int multiple = 1) {
  Job job{.min_ranks = min_ranks, .rank_multiple = multiple, .offered = parse_host_list(hosts, "")};
  job.hosts = fill_hosts(job.offered, ranks);
  HostPool host_pool(job);
  for (const int agent : lost) host_pool.lose(agent);
  const std::optional<HostAssignment> assignment = host_pool.assignment();
  if (!assignment) return host_pool.shortage();
  std::vector<std::string> parts;
  for (const Host& host : assignment->hosts)
    parts.push_back(fmt::format("{}:{}", host.name, host.ranks));
  return fmt::to_string(fmt::join(parts, ","));
}

TEST(HostPoolTest, SparesTakeTheLostPlaceAndTheOthersKeepTheirs) {
  EXPECT_EQ(after_losing({}, "a:2,b:2,c:2", 3), "a:2,b:1");
  EXPECT_EQ(after_losing({0}, "a:2,b:2,c:2", 3), "c:2,b:1");
  EXPECT_EQ(after_losing({0}, "a:1,b:1,c:8", 2), "c:1,b:1");
  EXPECT_EQ(after_losing({0, 2}, "a:1,b:1,c:1,d:1", 2), "d:1,b:1");
  EXPECT_EQ(after_losing({0}, "a:3,b:1,c:1,d:1,e:1", 4), "c:1,b:1,d:1,e:1");
  EXPECT_EQ(after_losing({0}, "a:2,b:4", 3), "b:3");
}

TEST(HostPoolTest, FewerRanksAreAMultipleAndNotTooFew) {
  EXPECT_EQ(after_losing({1}, "a:2,b:3,c:3", 8, 1), "a:2,c:3");
  EXPECT_EQ(after_losing({1}, "a:2,b:3,c:3", 8, 1, 2), "a:2,c:2");
  EXPECT_EQ(after_losing({1}, "a:2,b:3,c:3", 8, 5, 2),
            "5 slots are left, and the job needs 6; see --min-ranks");
  EXPECT_EQ(after_losing({1}, "a:1,b:1", 2),
            "1 slot is left, and the job needs 2; see --min-ranks");
}

TEST(RetriesTest, OnlyAHigherStepIsProgress) {
  const JobResult failure{1, "first"};
  Retries retries(1);
  retries.committed(4);
  retries.spend(failure);
  retries.committed(4);
  EXPECT_FALSE(retries.allow(failure));
  retries.committed(5);
  EXPECT_TRUE(retries.allow(failure));
  EXPECT_FALSE(retries.allow({2, "a mistake"}));
}

TEST(EventsTest, ACauseStaysOneValidString) {
  EXPECT_THAT(failure_event({1, "a \"b\"\n\xff"}).line,
              testing::EndsWith(", \"cause\": \"a \\\"b\\\"\\n\xef\xbf\xbd\"}\n"));
}

TEST(ResourcesTest, TheTightestLimitCountsAndCachedFilesMakeWay) {
  const fs::path root = fs::path(testing::TempDir()) / fmt::format("stretto-memory-{}", getpid());
  const auto write = [&](const fs::path& file, const char* text) {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  };
  write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 10 kB\n");
  write("proc/self/cgroup", "4:memory:/old\n0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(free_memory_bytes(root), 10240);
  write("sys/fs/cgroup/job/memory.max", "9000\n");
  write("sys/fs/cgroup/job/memory.current", "5000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 4000\ninactive_file 300\nactive_file 20\n");
  EXPECT_EQ(free_memory_bytes(root), 4320);
  write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "100\n");
  write("sys/fs/cgroup/memory/old/memory.usage_in_bytes", "101\n");
  EXPECT_EQ(free_memory_bytes(root), 0);

  write("proc/self/cgroup", "3:cpu,cpuacct:/old\n");
  write("sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(usable_cores(root), usable_cores(root / "nothing"));
  write("sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_quota_us", "150000\n");
  EXPECT_EQ(usable_cores(root), 1);
  fs::remove_all(root);
}

}  // namespace
}  // namespace stretto::detail
