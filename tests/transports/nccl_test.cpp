// The GPU back end's own logic, on the double of CUDA and NCCL.
#include <filesystem>
#include <fstream>
#include <thread>

#include <sched.h>
#include <unistd.h>

#include "stretto/transports/cuda/cuda_device.hpp"
#include "stretto/transports/cuda/numa.hpp"
#include "stretto/transports/cuda/settings.hpp"
#include "stretto/transports/profiling.hpp"
#include "tests/gpu/double/control.hpp"
#include "tests/transports/contract.hpp"
#include "tests/transports/gpu_cluster.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr auto int32 = DType::int32;
constexpr auto sum = Reduction::sum;

INSTANTIATE_TEST_SUITE_P(Nccl, CollectivesContract,
                         testing::Values(Venue(Network::simulated_unbuffered, through_gpus())),
                         testing::PrintToStringParamName());

Buffer own(Member& self, const std::vector<int>& values) {
  return upload(*self.device, self.device->create_stream(), buffer_of(values));
}

Future<std::vector<int>> read(Member& self, Future<Buffer> result) {
  const Buffer buffer = co_await result;
  co_return values_of<int>(co_await download(*self.device, self.device->create_stream(), buffer,
                                             Buffer::allocate(buffer.bytes)));
}

Future<> reduce(Member& self, Lane lane) {
  return self.collectives->all_reduce(self.everyone(lane), self.device->allocate(4), int32, sum, {})
      .done();
}

Cluster cluster_of(int size) {
  gpu_double::take_counts();
  return {Network::simulated_unbuffered, size, with_gpus()};
}

TEST(Nccl, MembersMayComeInAnyOrder) {
  cluster_of(3).run([](Member& self) -> Future<> {
    Collectives& calls = *self.collectives;
    const Group group{{2, 0, 1}};
    for (int round = 0; round < 4; ++round) {
      const auto all =
          calls.all_gather(group, own(self, {self.rank}), own(self, {9, 9, 9}), int32, {});
      EXPECT_EQ(co_await read(self, all), group.members);
      EXPECT_THAT(co_await read(self, calls.broadcast(group, own(self, {self.rank}), int32, 1, {})),
                  ElementsAre(1));
    }
    co_await calls.close();
  });
  const gpu_double::Counts counts = gpu_double::take_counts();
  EXPECT_EQ(counts.communicators, 1);
  EXPECT_EQ(counts.aborts, 3);
  EXPECT_GT(counts.late_launches, 0);
}

TEST(Nccl, ALaterGroupTakesOverTheCommunicatorOfARetiredOne) {
  cluster_of(3).run([](Member& self) -> Future<> {
    Collectives& calls = *self.collectives;
    for (int round = 1; round <= 5; ++round) {
      const Group group{{2, 0, 1}, Lane::general, static_cast<std::uint64_t>(round)};
      const auto total = calls.all_reduce(group, own(self, {round}), int32, sum, {});
      if (self.rank != 1) calls.retire(group);
      EXPECT_THAT(co_await read(self, total), ElementsAre(3 * round));
    }
    co_await calls.close();
  });
  EXPECT_EQ(gpu_double::take_counts().communicators, 1);
}

TEST(Nccl, LanesHaveTheirOwnCommunicatorsAndOneLaunchOrder) {
  Cluster cluster = cluster_of(2);
  cluster.run([](Member& self) -> Future<> {
    const Promise<Buffer> go;
    const auto first = self.collectives->all_reduce(
        self.everyone(Lane::gather), self.device->allocate(4), int32, sum, {.after = go.future()});
    const auto second = reduce(self, Lane::reduce);
    co_await self.scope.sleep(1s);
    EXPECT_FALSE(second.ready());
    go.fulfil();
    co_await second;
    EXPECT_TRUE(first.ready());
    co_await self.collectives->close();
  });
  EXPECT_EQ(gpu_double::take_counts().communicators, 2);
  cluster.simulation().run_for(1s);
  EXPECT_EQ(gpu_double::take_counts().polls, 0) << "an idle rank polls";
}

TEST(Nccl, ATensorRanksCallWaitsForNeitherATimerNorItsPeer) {
  Cluster cluster = cluster_of(2);
  cluster.run([](Member& self) { return reduce(self, Lane::tensor); });
  cluster.run([](Member& self) -> Future<> {
    if (self.rank == 1) co_await self.scope.sleep(1s);
    const TimePoint start = self.scope.loop().now();
    gpu_double::take_counts();
    for (int call = 0; call < 20; ++call) co_await reduce(self, Lane::tensor);
    EXPECT_GT(gpu_double::take_counts().late_launches, 0);
    EXPECT_EQ(self.scope.loop().now(), start);
    co_await self.collectives->close();
  });
}

TEST(Nccl, ExchangesInARingNeedOnlyTheirPeers) {
  cluster_of(4).run([](Member& self) -> Future<> {
    if (self.rank == 3) co_return;
    const Rank previous = (self.rank + 2) % 3;
    const auto received = self.collectives->exchange(
        self.everyone(Lane::pipeline), {{(self.rank + 1) % 3, own(self, {self.rank})}},
        {{previous, self.device->allocate(4)}}, {});
    EXPECT_THAT(co_await read(self, received.then([](auto all) { return all.received.at(0); })),
                ElementsAre(previous));
  });
}

// It passes through each of the back end's waits once, and needs every one.
Future<> relay(Member& self) {
  Collectives& calls = *self.collectives;
  const Buffer value = own(self, {1});
  const auto first = calls.all_reduce(self.everyone(Lane::gather), value, int32, sum, {});
  Buffer again = value;
  again.ready = nullptr;
  const Buffer summed =
      co_await calls.all_reduce(self.everyone(Lane::reduce), again, int32, sum, {.after = first});
  const Buffer copy = self.device->copy(summed, own(self, {0}), self.device->create_stream());
  EXPECT_THAT(co_await read(self, make_ready_future(copy)), ElementsAre(4));
  co_await calls.close();
}

TEST(Nccl, WithoutAnyOneOfItsWaitsItRaces) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  gpu_double::drop_waits(0, 0);
  cluster_of(2).run(relay);
  const std::int64_t waits = gpu_double::count_waits();
  EXPECT_EQ(waits, 10);
  for (std::int64_t wait = 0; wait < waits; ++wait) {
    EXPECT_DEATH((gpu_double::drop_waits(wait), cluster_of(2).run(relay)), "a race") << wait;
  }
}

Future<> reduce_in_two_lanes(Member& self) {
  return when_all({reduce(self, Lane::gather), reduce(self, Lane::reduce)});
}

std::string ending_of_first(Cluster& cluster) {
  return cluster.wait(cluster.start(0, [](Member& self) { return self.system->ended(); }));
}

TEST(Nccl, AnAsynchronousErrorFailsTheRankAndAbortsItsCommunicators) {
  {
    Cluster cluster = cluster_of(2);
    cluster.run(reduce_in_two_lanes);
    cluster.run_on(0, reduce_in_two_lanes);
    gpu_double::break_network(0);
    EXPECT_EQ(ending_of_first(cluster), "NCCL could not communicate among ranks 0, 1: it broke");
  }
  EXPECT_EQ(gpu_double::take_counts().aborts, 4);
}

TEST(Nccl, APeerThatFallsSilentEndsInAStall) {
  ClusterOptions options = with_gpus();
  options.stall_timeout = 2s;
  Cluster cluster(Network::simulated, 2, options);
  cluster.run(reduce_in_two_lanes);
  gpu_double::fall_silent(1);
  cluster.run(reduce_in_two_lanes);
  EXPECT_THAT(ending_of_first(cluster), HasSubstr("rank 0 waited 2 s in all_reduce of 1 int32"));
}

/// NCCL's settings last for a process, so each of these tests takes a new one.
void in_new_process(const std::function<void()>& body) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): it has one thread.
    for (const char* name : {"NCCL_LAUNCH_ORDER_IMPLICIT", "NCCL_RAS_ENABLE"}) unsetenv(name);
    body();
    std::_Exit(testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

// NOLINTNEXTLINE(concurrency-mt-unsafe): as above.
void set_variable(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

TEST(Nccl, LanesKeepOneOrderWhereTheProgramMayHaveLaunchedBefore) {
  in_new_process([] {
    const CudaContext programs(load_cuda_api(), 0);
    cluster_of(2).run([](Member& self) -> Future<> {
      for (int round = 0; round < 3; ++round) co_await reduce_in_two_lanes(self);
      co_await self.collectives->close();
    });
    EXPECT_EQ(std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT"), nullptr);
  });
}

TEST(Nccl, ItsConfigurationFileWinsOverOurDefaultsAndIsChecked) {
  in_new_process([] {
    const std::string file = testing::TempDir() + "stretto-nccl-" + std::to_string(getpid());
    set_variable("NCCL_CONF_FILE", file);
    std::ofstream(file) << "# The site's.\n#NCCL_RAS_ENABLE=1\nNCCL_SOCKET_IFNAME=ib0\n";
    open_cuda_device({.interface = "eth0"});
    EXPECT_EQ(std::getenv("NCCL_SOCKET_IFNAME"), nullptr);
    EXPECT_STREQ(std::getenv("NCCL_RAS_ENABLE"), "0");
    std::ofstream(file) << "NCCL_COMM_BLOCKING=1";
    EXPECT_THAT([] { open_cuda_device({}); },
                testing::ThrowsMessage<UsageError>(HasSubstr("nccl.conf")));
    std::filesystem::remove(file);
  });
}

TEST(Nccl, RanksThatAreEachShownTheSameGpuPoseAsDifferentHosts) {
  in_new_process([] {
    set_variable(share_gpus_variable, "1");
    open_cuda_device({.index = 0, .rank = 5});
    EXPECT_THAT(std::getenv("NCCL_HOSTID"), testing::EndsWith("/5"));
  });
}

TEST(Gpu, ARankKeepsThoseOfItsCoresThatAreNearIt) {
  in_new_process([] {
    const auto own_cores = [] {
      cpu_set_t cores{};
      sched_getaffinity(0, sizeof cores, &cores);
      return CPU_COUNT(&cores);
    };
    const std::filesystem::path device =
        testing::TempDir() + "stretto-pci-" + std::to_string(getpid());
    std::filesystem::create_directory(device);
    const int all = own_cores();
    std::ofstream(device / "local_cpulist") << "1020-1022\n";
    bind_to_cores_near(device);
    EXPECT_EQ(own_cores(), all);
    const int core = sched_getcpu();
    std::ofstream(device / "local_cpulist") << "1020," << core << "-" << core << ",1022\n";
    std::jthread([&] { bind_to_cores_near(device); }).join();
    EXPECT_EQ(own_cores(), 1);
    EXPECT_EQ(sched_getcpu(), core);
    std::filesystem::remove_all(device);
  });
}

TEST(Gpu, KnowsItsNameAndTheMostThatItHasHeld) {
  const auto device = open_cuda_device({.index = 1});
  const Buffer kept = device->allocate(100);
  device->allocate(50);
  device->allocate(20);
  EXPECT_EQ(gpu_facts(*device)->name, "GPU double");
  EXPECT_EQ(gpu_facts(*device)->peak_bytes, 150);
  EXPECT_FALSE(gpu_facts(*make_host_device()));
  EXPECT_THAT([] { open_cuda_device({.index = 8}); },
              testing::ThrowsMessage<UsageError>(HasSubstr("local rank 8 has no GPU")));
}

}  // namespace
}  // namespace stretto::detail
