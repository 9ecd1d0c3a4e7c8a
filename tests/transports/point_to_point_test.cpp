// What tagged sends and receives promise, on every Fabric.
#include "tests/transports/cluster.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

class TaggedMessages : public testing::TestWithParam<Network> {};

Future<> send_to(Member& self, Rank peer, const Buffer& buffer, int tag = 0) {
  return self.collectives->send(self.everyone(), {peer, buffer, tag});
}

Future<Rank> receive_from(Member& self, std::optional<Rank> peer, const Buffer& buffer,
                          int tag = 0) {
  return self.collectives->receive(self.everyone(), {peer, buffer, tag});
}

TEST_P(TaggedMessages, MatchByTagAndThenInOrder) {
  Cluster(GetParam(), 2).run([](Member& self) -> Future<> {
    const Rank peer = 1 - self.rank;
    for (const std::size_t bytes : {0, 8, 1'000'000}) {
      const Future<> sent = when_all({send_to(self, peer, pattern(bytes, 1), 7),
                                      send_to(self, peer, pattern(bytes, 2), 7),
                                      send_to(self, peer, pattern(bytes, 3), 8)});
      co_await self.collectives->barrier(self.everyone(), {});  // It does not wait for them.
      for (const int seed : {3, 1, 2}) {
        const Buffer got = Buffer::allocate(bytes);
        co_await receive_from(self, peer, got, seed == 3 ? 8 : 7);
        EXPECT_TRUE(same_bytes(got, pattern(bytes, seed))) << bytes;
      }
      co_await sent;
    }
  });
}

TEST_P(TaggedMessages, AReceiveFromAnyRankGivesTheSender) {
  Cluster(GetParam(), 4).run([](Member& self) -> Future<> {
    if (self.rank != 0) co_return co_await send_to(self, 0, buffer_of<int>({self.rank}));
    std::vector<Rank> senders;
    for (const Buffer got = Buffer::allocate(4); senders.size() < 3;) {
      senders.push_back(co_await receive_from(self, std::nullopt, got));
      EXPECT_EQ(got.as<int>()[0], senders.back());
    }
    EXPECT_THAT(senders, testing::UnorderedElementsAre(1, 2, 3));
  });
}

TEST_P(TaggedMessages, SizesThatDifferAreNamed) {
  Cluster cluster(GetParam(), 2);
  cluster.start(0, [](Member& self) { return send_to(self, 1, pattern(4, 0), 3); });
  EXPECT_EQ(cluster.wait(cluster.start(
                1, [](Member& self) { return receive_from(self, 0, pattern(8, 0), 3).done(); })),
            "ranks diverged: rank 0 called send of 4 bytes with tag 3 where rank 1 called receive "
            "of 8 bytes with tag 3 from rank 0");
}

TEST_P(TaggedMessages, NobodyWaitsForARankThatHasLeft) {
  Cluster cluster(GetParam(), 3);
  cluster.run_on(0, [](Member& self) { return self.collectives->close(); });
  const auto sent = cluster.start(1, [](Member& self) { return send_to(self, 0, pattern(4, 0)); });
  EXPECT_THAT(cluster.wait(sent), HasSubstr("send of 4 bytes to rank 0, but rank 0 left the job"));
  const auto got =
      cluster.start(2, [](Member& self) { return receive_from(self, 0, pattern(4, 0)).done(); });
  EXPECT_THAT(cluster.wait(got), HasSubstr("from rank 0, but rank 0 left the job"));
}

TEST_P(TaggedMessages, AReceiveFromAnyRankEndsOnceAllOthersHaveLeft) {
  Cluster cluster(GetParam(), 3);
  cluster.run_on(1, [](Member& self) { return self.collectives->close(); });
  const auto any = [](Member& self) { return receive_from(self, {}, pattern(4, 0)).done(); };
  const auto first = cluster.start(0, any);
  const auto second = cluster.start(0, any);
  cluster.run_on(2, [](Member& self) -> Future<> {
    co_await send_to(self, 0, pattern(4, 0));
    co_await self.collectives->close();
  });
  EXPECT_EQ(cluster.wait(first), "");
  EXPECT_THAT(cluster.wait(second), HasSubstr("any rank, but no other rank of the group is left"));
}

TEST(TaggedMessagesInTime, TheTimeoutRunsOnlyOnceAMessageIsAwaited) {
  Cluster cluster(Network::simulated, 2);
  cluster.start(1, [](Member& self) {
    return self.collectives->send(self.everyone(),
                                  {.peer = 0, .buffer = pattern(4, 0), .tag = 2, .timeout = 1h});
  });
  const Future<> got = cluster.start(0, [](Member& self) -> Future<> {
    const Promise<> awaited;
    const Future<Rank> early = self.collectives->receive(
        self.everyone(), {1, pattern(4, 0), 1, "", awaited.future(), Duration(5s)});
    co_await self.scope.sleep(10min);
    EXPECT_FALSE(early.ready());
    awaited.fulfil();
    co_await early;
  });
  EXPECT_EQ(cluster.wait(got),
            "rank 0 waited 5 s in receive of 4 bytes with tag 1 from rank 1; rank 1 has called "
            "send of 4 bytes with tag 2, which nothing receives");
}

INSTANTIATE_TEST_SUITE_P(, TaggedMessages, every_network(), testing::PrintToStringParamName());

}  // namespace
}  // namespace stretto::detail
