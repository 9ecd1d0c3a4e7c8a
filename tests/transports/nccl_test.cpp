// The GPU back end's own logic, against a stand-in for CUDA and NCCL.
#include "stretto/transports/cuda/cuda_device.hpp"
#include "tests/transports/cluster.hpp"
#include "tests/transports/fake_cuda.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

constexpr auto int32 = DType::int32;
constexpr auto sum = Reduction::sum;

/// The values are there only after the buffer's event.
Buffer upload(Member& self, Stream stream, const std::vector<int>& values) {
  const Buffer host = buffer_of(values);
  return self.device->copy(host, self.device->allocate(host.bytes), stream);
}

Future<std::vector<int>> download(Member& self, Future<Buffer> result) {
  const Buffer buffer = co_await result;
  while (!self.device->has_happened(buffer.ready)) co_await self.scope.sleep(1ms);
  co_return values_of<int>(buffer);
}

class Nccl : public testing::Test {
 protected:
  static Cluster cluster_of(int size) {
    return {Network::simulated_unbuffered, size, {.make_device = [](Rank rank) {
              return std::make_unique<CudaDevice>(FakeCuda::api(), rank);
            }}};
  }

  FakeCuda cuda;
};

TEST_F(Nccl, EveryCallWaitsForItsInputAndGivesAnEvent) {
  for (const int size : {1, 3}) {
    cluster_of(size).run([size](Member& self) -> Future<> {
      Collectives& calls = *self.collectives;
      Group group = self.everyone();
      std::ranges::reverse(group.members);
      const Stream stream = self.device->create_stream();
      const auto own = [&](int count) {
        return upload(self, stream, std::vector(count, self.rank));
      };
      const int total = size * (size - 1) / 2;
      EXPECT_EQ(co_await download(self, calls.all_gather(group, own(1), own(size), int32, {})),
                group.members);
      EXPECT_THAT(
          co_await download(self, calls.reduce_scatter(group, own(size), own(1), int32, sum, {})),
          ElementsAre(total));
      EXPECT_THAT(co_await download(self, calls.all_reduce(group, own(2), int32, sum, {})),
                  ElementsAre(total, total));
      EXPECT_THAT(co_await download(self, calls.broadcast(group, own(1), int32, size - 1, {})),
                  ElementsAre(size - 1));
      co_await calls.all_reduce(group, own(0), int32, sum, {});
      co_await calls.close();
    });
  }
  EXPECT_EQ(cuda.ids, 1);
  EXPECT_EQ(cuda.aborts, 3);
}

TEST_F(Nccl, LanesHaveTheirOwnCommunicatorsAndOneLaunchOrder) {
  Cluster cluster = cluster_of(2);
  cluster.run([](Member& self) -> Future<> {
    const Promise<Buffer> go;
    const auto reduce = [&](Lane lane, std::optional<Future<Buffer>> after) {
      return self.collectives->all_reduce(self.everyone(lane), self.device->allocate(4), int32, sum,
                                          {.after = after});
    };
    const auto first = reduce(Lane::gather, go.future());
    const auto second = reduce(Lane::reduce, {});
    co_await self.scope.sleep(1s);
    EXPECT_FALSE(second.ready());
    go.fulfil();
    co_await second;
    EXPECT_TRUE(first.ready());
    co_await self.collectives->close();
  });
  EXPECT_EQ(cuda.ids, 2);
  const int polls = cuda.polls;
  cluster.simulation().run_for(1s);
  EXPECT_EQ(cuda.polls, polls) << "an idle rank polls";
}

TEST_F(Nccl, OpposingExchangesNeedOnlyTheirPeers) {
  cluster_of(4).run([](Member& self) -> Future<> {
    if (self.rank == 3) co_return;
    const Rank next = (self.rank + 1) % 3;
    const Rank previous = (self.rank + 2) % 3;
    const auto received = self.collectives->exchange(
        self.everyone(Lane::pipeline),
        {{next, upload(self, self.device->create_stream(), {self.rank})}},
        {{previous, self.device->allocate(4)}}, {});
    EXPECT_THAT(co_await download(self, received.then([](auto all) { return all.at(0); })),
                ElementsAre(previous));
  });
}

TEST_F(Nccl, AnAsynchronousErrorFailsTheRankAndAbortsItsCommunicators) {
  {
    Cluster cluster = cluster_of(2);
    const auto reduce = [](Member& self) {
      return self.collectives
          ->all_reduce(self.everyone(Lane::reduce), self.device->allocate(4), int32, sum, {})
          .done();
    };
    cluster.run(reduce);
    cluster.run_on(0, reduce);
    cuda.asynchronous_error = ncclRemoteError;
    EXPECT_EQ(cluster.wait(cluster.start(0, [](Member& self) { return self.system->ended(); })),
              "NCCL could not communicate among ranks 0, 1: it broke");
  }
  EXPECT_EQ(cuda.aborts, 2);
}

TEST(Gpu, OpensExactlyWhenNothingIsMissing) {
  if (const auto missing = why_no_gpu()) {
    EXPECT_THAT([] { open_cuda_device(0); }, testing::ThrowsMessage<UsageError>(*missing));
  } else {
    EXPECT_EQ(open_cuda_device(0)->memory(), MemoryKind::device);
  }
}

}  // namespace
}  // namespace stretto::detail
