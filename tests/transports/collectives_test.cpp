// What collectives promise, on every Fabric and through NCCL.
#include <array>
#include <cmath>
#include <numeric>

#include "tests/transports/contract.hpp"

namespace stretto::detail {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr auto int32 = DType::int32;
constexpr auto sum = Reduction::sum;

/// Element i is (first + i) x factor.
Buffer ramp(std::size_t count, std::size_t factor, std::size_t first = 0) {
  const Buffer buffer = Buffer::allocate(count * 4);
  for (std::uint32_t& value : buffer.as<std::uint32_t>()) value = ++first * factor;
  return buffer;
}

/// Makes every kind of call with `count` elements, and checks each result.
Future<> call_everything(Member& self, Group group, std::size_t count) {
  Collectives& calls = *self.collectives;
  const std::size_t size = group.members.size();
  const auto index =
      static_cast<std::size_t>(std::ranges::find(group.members, self.rank) - group.members.begin());
  const std::size_t total = size * (size + 1) / 2;
  const std::size_t bytes = count * 4;

  for (const bool in_place : {false, true}) {
    const Buffer whole = ramp(count * size, index + 1);
    const Buffer shard = in_place ? whole.slice(index * bytes, bytes) : Buffer::allocate(bytes);
    const Buffer reduced = co_await calls.reduce_scatter(group, whole, shard, int32, sum, {});
    EXPECT_TRUE(same_bytes(reduced, ramp(count, total, index * count))) << count;
    EXPECT_TRUE(in_place || same_bytes(whole, ramp(count * size, index + 1))) << count;
    const Buffer gathered = co_await calls.all_gather(group, shard, whole, int32, {});
    EXPECT_TRUE(same_bytes(gathered, ramp(count * size, total))) << count;
  }
  const Buffer summed = co_await calls.all_reduce(group, ramp(count, index + 1), int32, sum, {});
  EXPECT_TRUE(same_bytes(summed, ramp(count, total))) << count;
  const Rank root = group.members[count % size];
  const Buffer shared = co_await calls.broadcast(group, pattern(bytes, self.rank), int32, root, {});
  EXPECT_TRUE(same_bytes(shared, pattern(bytes, root))) << count;
  const bool is_root = self.rank == root;
  const Buffer reduced = co_await calls.reduce(group, ramp(count, index + 1), int32, sum, root, {});
  EXPECT_TRUE(same_bytes(reduced, ramp(count, is_root ? total : index + 1))) << count;

  std::vector<Buffer> parts;
  while (is_root && parts.size() < size) parts.push_back(Buffer::allocate(bytes));
  co_await calls.gather(group, pattern(bytes, index), parts, int32, root, {});
  for (std::size_t from = 0; from < parts.size(); ++from) {
    EXPECT_TRUE(same_bytes(parts[from], pattern(bytes, from))) << count;
  }
  const Buffer own = Buffer::allocate(bytes);
  co_await calls.scatter(group, parts, own, int32, root, {});
  EXPECT_TRUE(same_bytes(own, pattern(bytes, index))) << count;

  // The parts are unequal, and some are empty.
  const auto part = [&](std::size_t from, std::size_t to) {
    return pattern(((from + (2 * to)) % 3) * count, (from * size) + to);
  };
  std::vector<Buffer> sends;
  std::vector<Buffer> receives;
  for (std::size_t other = 0; other < size; ++other) {
    sends.push_back(part(index, other));
    receives.push_back(Buffer::allocate(part(other, index).bytes));
  }
  co_await calls.all_to_all(group, sends, receives, {});
  for (std::size_t from = 0; from < size; ++from) {
    EXPECT_TRUE(same_bytes(receives[from], part(from, index))) << count;
  }
  co_await calls.barrier(group, {});
}

/// NCCL has one order of calls across groups and lanes, and its own order of summation.
class HostCollectives : public testing::TestWithParam<Network> {};

TEST_P(CollectivesContract, AnyNumberOfRanksAndAnyLength) {
  for (const int size : {1, 2, 3, 4, 5, 8}) {
    cluster_of(size).run([](Member& self) -> Future<> {
      for (const std::size_t count : {0, 1, 7, 8193, 131'073}) {
        co_await call_everything(self, self.everyone(), count);
      }
      co_await self.collectives->close();
    });
  }
}

TEST_P(CollectivesContract, MoreChunksThanAreUnderWayAtOnce) {
  cluster_of(3).run([](Member& self) { return call_everything(self, self.everyone(), 1'600'001); });
}

TEST_P(HostCollectives, SubGroupsInAnyOrderOfMembersRunAtOnce) {
  Cluster(GetParam(), 5).run([](Member& self) {
    const Group part{self.rank % 2 == 0 ? std::vector{4, 0, 2} : std::vector{3, 1}};
    return when_all(
        {call_everything(self, part, 9001), call_everything(self, self.everyone(), 9001)});
  });
}

TEST_P(HostCollectives, GroupsOfTheSameMembersHaveEachTheirOwnOrder) {
  Cluster(GetParam(), 2).run([](Member& self) {
    const Group first{{0, 1}, Lane::general, self.rank == 0 ? 1U : 2U};
    const Group second{{0, 1}, Lane::general, self.rank == 0 ? 2U : 1U};
    return when_all({call_everything(self, first, first.identity),
                     call_everything(self, second, second.identity)});
  });
}

TEST_P(CollectivesContract, RanksThatDisagreeOnAPartAreNamed) {
  const auto errors = cluster_of(2).attempt([](Member& self) {
    const std::vector sends{pattern(4, 0), pattern(4, 0)};
    const std::vector receives{pattern(self.rank == 0 ? 4 : 8, 0), pattern(4, 0)};
    return self.collectives->all_to_all(self.everyone(), sends, receives, {}).done();
  });
  EXPECT_THAT(errors,
              testing::Each(HasSubstr("rank 1 called exchange of 8 bytes from rank 0 to rank 1")));
}

TEST(Collectives, ACallsOwnTimeoutRunsWhileOtherCallsComplete) {
  const auto errors = Cluster(Network::simulated, 2).attempt([](Member& self) -> Future<> {
    const Future<> lonely = self.rank == 0
                                ? self.collectives->barrier({{0, 1}, Lane::general, 7},
                                                            {.timeout = std::chrono::seconds(2)})
                                : Future<>();
    for (int call = 0; call < 10; ++call) {
      co_await self.collectives->barrier(self.everyone(), {});
      co_await self.scope.sleep(std::chrono::seconds(1));
    }
  });
  EXPECT_THAT(errors[0], HasSubstr("rank 0 waited 2 s in barrier with rank 1"));
}

TEST_P(CollectivesContract, LargeCallsSendTheLeastThatIsPossible) {
  cluster_of(4).run([](Member& self) -> Future<> {
    constexpr std::size_t quarter = 1 << 20;
    Collectives& calls = *self.collectives;
    const Buffer whole = pattern(4 * quarter, 0);
    const Buffer shard = pattern(quarter, 0);
    co_await calls.all_gather(self.everyone(), shard, whole, int32, {});
    EXPECT_EQ(calls.sent_bytes(), 3 * quarter);
    co_await calls.reduce_scatter(self.everyone(), whole, shard, int32, sum, {});
    EXPECT_EQ(calls.sent_bytes(), 6 * quarter);
    co_await calls.all_reduce(self.everyone(), whole, int32, sum, {});
    EXPECT_EQ(calls.sent_bytes(), 12 * quarter);
  });
}

TEST_P(HostCollectives, SumsHaveTheSameBitsOnEveryRankAndAtAnyTiming) {
  const auto sums = [](Network network, std::uint64_t seed, std::size_t count) {
    std::vector<Buffer> results(5);
    Cluster(network, 5, {.seed = seed}).run([&](Member& self) -> Future<> {
      std::vector<float> values(count);
      for (std::size_t i = 0; i < count; ++i) {
        values[i] = std::tan(static_cast<float>((5 * i) + self.rank));
      }
      results[self.rank] = co_await self.collectives->all_reduce(self.everyone(), buffer_of(values),
                                                                 DType::float32, sum, {});
    });
    return results;
  };
  for (const std::size_t count : {100, 20'000}) {
    const Buffer expected = sums(Network::simulated, 1, count)[0];
    for (const Buffer& got : sums(GetParam(), 2, count)) EXPECT_TRUE(same_bytes(got, expected));
  }
}

TEST_P(CollectivesContract, ReductionAndTypeAreThoseAskedFor) {
  cluster_of(3).run([](Member& self) -> Future<> {
    const std::array expected{9.0, 24.0, 2.0, 4.0};
    for (const Reduction how : {sum, Reduction::product, Reduction::min, Reduction::max}) {
      const Buffer result = co_await self.collectives->all_reduce(
          self.everyone(), buffer_of<double>({self.rank + 2.0}), DType::float64, how, {});
      EXPECT_THAT(values_of<double>(result), ElementsAre(expected.at(static_cast<int>(how))));
    }
  });
}

TEST_P(CollectivesContract, OpposingExchangesMatchInOrderAndInvolveOnlyTheirPeers) {
  cluster_of(3).run([](Member& self) -> Future<> {
    const Group group = self.everyone(Lane::pipeline);
    const Rank peer = 2 - self.rank;
    for (std::size_t bytes = 1; self.rank != 1 && bytes < 2'000'000; bytes *= 100) {
      const auto [got, ready] = co_await self.collectives->exchange(
          group, {{peer, pattern(bytes, self.rank)}, {peer, pattern(bytes, 7)}},
          {{peer, Buffer::allocate(bytes)}, {peer, Buffer::allocate(bytes)}}, {});
      EXPECT_EQ(got.size(), 2);
      EXPECT_TRUE(same_bytes(got.at(0), pattern(bytes, peer)));
      EXPECT_TRUE(same_bytes(got.at(1), pattern(bytes, 7)));
    }
    co_await self.collectives->barrier(group, {});
  });
}

TEST_P(HostCollectives, AHeldCallKeepsItsPlaceAndHoldsNoOtherLane) {
  Cluster(GetParam(), 2).run([](Member& self) -> Future<> {
    Collectives& calls = *self.collectives;
    self.timeline.start();
    const Promise<Buffer> go;
    const Buffer late = buffer_of<int>({0});
    const Group gather = self.everyone(Lane::gather);
    const auto held = calls.all_reduce(gather, late, int32, sum, {"held", go.future()});
    const Future<> behind = calls.barrier(gather, {});
    co_await calls.barrier(self.everyone(Lane::reduce), {});
    EXPECT_FALSE(held.ready() || behind.ready());
    late.as<int>()[0] = 21;
    go.fulfil(Buffer{});
    co_await behind;
    EXPECT_THAT(values_of<int>(held.get()), ElementsAre(42));

    const std::vector<Span> spans = self.timeline.spans();
    EXPECT_EQ(spans.at(0).track, "reduce");
    EXPECT_EQ(spans.at(1).track, "gather");
    EXPECT_EQ(spans.at(1).name, "all_reduce held");
    EXPECT_GE(spans.at(1).begin, spans.at(0).end);
  });
}

TEST_P(CollectivesContract, ACallOutlivesItsCaller) {
  cluster_of(2).run([](Member& self) -> Future<> {
    const Buffer buffer = ramp(50'000, 1);
    Scope(self.loop).run(
        [&] { self.collectives->all_reduce(self.everyone(), buffer, int32, sum, {}); });
    co_await self.collectives->close();
    EXPECT_TRUE(same_bytes(buffer, ramp(50'000, 2)));
  });
}

INSTANTIATE_TEST_SUITE_P(Host, CollectivesContract,
                         testing::ConvertGenerator<Network>(every_network()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, HostCollectives, every_network(), testing::PrintToStringParamName());

TEST(Collectives, RefuseBadArgumentsAndCarryOn) {
  Cluster(Network::simulated, 2).run([](Member& self) {
    Collectives& calls = *self.collectives;
    const Group all = self.everyone();
    const Buffer whole = Buffer::allocate(16);
    Buffer on_gpu = whole;
    on_gpu.kind = MemoryKind::device;
    const auto refuses = [](const char* fault, const std::function<void()>& call) {
      EXPECT_THAT(call, ThrowsMessage<UsageError>(HasSubstr(fault)));
    };
    refuses("is not in the group", [&] { calls.barrier({}, {}); });
    refuses("names rank 2, in a job of 2", [&] { calls.barrier({{0, 1, 2}}, {}); });
    refuses("names rank 1 twice", [&] { calls.barrier({{1, 0, 1}}, {}); });
    refuses("the root, rank 5", [&] { calls.broadcast(all, whole, int32, 5, {}); });
    refuses("whole number", [&] { calls.all_reduce(all, whole.slice(0, 6), int32, sum, {}); });
    refuses("not 2 shards of 16", [&] { calls.all_gather(all, whole, whole, int32, {}); });
    refuses("overlaps", [&] { calls.all_gather(all, whole.slice(4, 8), whole, int32, {}); });
    refuses("mix host and GPU", [&] { calls.all_gather(all, whole, on_gpu, int32, {}); });
    refuses("computes on the CPU", [&] { calls.all_reduce(all, on_gpu, int32, sum, {}); });
    refuses("must give 2 parts", [&] { calls.all_to_all(all, {whole}, {whole, whole}, {}); });
    refuses("differ in size",
            [&] { calls.gather(all, whole, {whole, whole.slice(0, 4)}, int32, self.rank, {}); });
    refuses("not another member", [&] { calls.exchange(all, {{self.rank, whole}}, {}, {}); });
    return call_everything(self, all, 3);
  });
}

TEST(Collectives, SmallCallsOnAThousandRanksTakeFewSteps) {
  static constexpr int size = 1000;
  Cluster cluster(Network::simulated, size);
  cluster.run([](Member& self) -> Future<> {
    const Buffer count =
        co_await self.collectives->all_reduce(self.everyone(), buffer_of<int>({1}), int32, sum, {});
    EXPECT_THAT(values_of<int>(count), ElementsAre(size));
    co_await self.collectives->broadcast(self.everyone(), count, int32, 7, {});
    co_await self.collectives->barrier(self.everyone(), {});
  });
  EXPECT_LT(cluster.simulation().now().time_since_epoch(), 40 * SimulationOptions{}.max_latency);
}

TEST(Collectives, TreesTakeAnyNumberOfRanksAndAnyRoot) {
  for (const int size : {6, 9, 13, 17}) {
    Cluster(Network::simulated_unbuffered, size).run([](Member& self) -> Future<> {
      for (int count = 0; count < self.size; ++count) {
        co_await call_everything(self, self.everyone(), count);
      }
    });
  }
}

/// The bytes that each host of 8 ranks gets from others, in each kind of call on `bytes`.
std::vector<std::vector<std::size_t>> bytes_into_hosts(int size, std::size_t bytes) {
  constexpr int per_host = 8;
  Cluster cluster(Network::simulated, size);
  std::vector<std::vector<std::size_t>> calls;
  cluster.simulation().watch_transfers([&](Rank from, Rank to, std::size_t sent) {
    if (from / per_host != to / per_host) calls.back().at(to / per_host) += sent;
  });
  const Buffer whole = pattern(bytes, 0);  // No value is read, so all ranks use the one.
  const auto shard = [&](Member& self) {
    return whole.slice(self.rank * bytes / size, bytes / size);
  };
  const auto count = [&](const std::function<Future<Buffer>(Member&, Collectives&)>& call) {
    calls.emplace_back(size / per_host);
    cluster.run([&](Member& self) { return call(self, *self.collectives).done(); });
  };
  count([&](Member& self, Collectives& all) {
    return all.broadcast(self.everyone(), whole, int32, 11, {});
  });
  count([&](Member& self, Collectives& all) {
    return all.all_gather(self.everyone(), shard(self), whole, int32, {});
  });
  count([&](Member& self, Collectives& all) {
    return all.reduce_scatter(self.everyone(), whole, shard(self), int32, sum, {});
  });
  count([&](Member& self, Collectives& all) {
    return all.all_reduce(self.everyone(), whole, int32, sum, {});
  });
  return calls;
}

TEST(Collectives, SmallCallsOn1024RanksLeaveAndEnterEachHostOnce) {
  constexpr std::size_t hosts = 128;
  constexpr std::size_t bytes = 4096;
  std::vector<std::size_t> crossings;
  for (const auto& call : bytes_into_hosts(1024, bytes)) {
    crossings.push_back(std::reduce(call.begin(), call.end()) / bytes);
  }
  EXPECT_THAT(crossings, ElementsAre(hosts - 1, 2 * (hosts - 1), 2 * (hosts - 1), 2 * (hosts - 1)));
}

TEST(Collectives, LargeCallsBringEachByteIntoAHostOnce) {
  using testing::Each;
  using testing::Le;
  constexpr std::size_t bytes = 1 << 20;
  EXPECT_THAT(bytes_into_hosts(64, bytes),
              ElementsAre(Each(Le(bytes)), Each(bytes * 63 / 64), Each(bytes * 63 / 64),
                          Each(bytes * 63 / 32)));
}

}  // namespace
}  // namespace stretto::detail
