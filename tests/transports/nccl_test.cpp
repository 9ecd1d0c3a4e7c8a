// The GPU back end's own logic, on the double of CUDA and NCCL.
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

TEST(Nccl, ExchangesInARingNeedOnlyTheirPeers) {
  cluster_of(4).run([](Member& self) -> Future<> {
    if (self.rank == 3) co_return;
    const Rank previous = (self.rank + 2) % 3;
    const auto received = self.collectives->exchange(
        self.everyone(Lane::pipeline), {{(self.rank + 1) % 3, own(self, {self.rank})}},
        {{previous, self.device->allocate(4)}}, {});
    EXPECT_THAT(co_await read(self, received.then([](auto all) { return all.at(0); })),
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

TEST(Gpu, KnowsItsNameAndTheMostThatItHasHeld) {
  const auto device = open_cuda_device(1);
  const Buffer kept = device->allocate(100);
  device->allocate(50);
  device->allocate(20);
  EXPECT_EQ(gpu_facts(*device)->name, "GPU double");
  EXPECT_EQ(gpu_facts(*device)->peak_bytes, 150);
  EXPECT_FALSE(gpu_facts(*make_host_device()));
  EXPECT_THAT([] { open_cuda_device(8); },
              testing::ThrowsMessage<UsageError>(HasSubstr("local rank 8 has no GPU")));
}

}  // namespace
}  // namespace stretto::detail
