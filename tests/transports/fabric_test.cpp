// What every Fabric promises.
#include <array>

#include "tests/transports/cluster.hpp"

namespace stretto::detail {
namespace {

using testing::HasSubstr;

/// On both sides of the sizes at which UCX changes protocol.
constexpr std::array<std::size_t, 9> sizes{0, 1, 100, 8000, 8300, 70'000, 300'000, 3'000'001, 7};

class FabricContract : public testing::TestWithParam<Network> {
 protected:
  static Cluster cluster_of(int size) { return {GetParam(), size, {.fabric_only = true}}; }
};

TEST_P(FabricContract, PacketsOfEverySizeArriveWholeAndInOrder) {
  const auto packet = [](Rank from, std::size_t number) {
    const Buffer text = pattern(sizes[number % sizes.size()], from);
    Packet made{.bytes = std::string(text.as<char>().data(), text.bytes)};
    for (std::size_t i = 1; i <= number % 3; ++i) {
      made.buffers.push_back(pattern(sizes[(number + (4 * i)) % sizes.size()], number));
    }
    return made;
  };
  constexpr std::size_t count = 18;
  cluster_of(3).run([&](Member& self) -> Future<> {
    if (self.rank > 0) {
      for (std::size_t i = 0; i < count; ++i) self.fabric->post(0, packet(self.rank, i));
      co_await self.fabric->flush();
      co_return;
    }
    co_await self.inbox.holds(2 * count);
    std::array<std::size_t, 3> seen{};
    for (const auto& [from, got] : self.inbox.packets) {
      const Packet expected = packet(from, seen.at(from)++);
      EXPECT_TRUE(got.bytes == expected.bytes);
      EXPECT_TRUE(std::ranges::equal(got.buffers, expected.buffers, same_bytes));
    }
  });
}

TEST_P(FabricContract, ABurstBeyondAnyQueueKeepsItsOrder) {
  constexpr std::size_t count = 3000;
  cluster_of(2).run([](Member& self) -> Future<> {
    for (std::size_t i = 0; i < count; ++i) self.fabric->post(1 - self.rank, {std::to_string(i)});
    co_await self.inbox.holds(count);
    for (std::size_t i = 0; i < count; ++i) {
      EXPECT_EQ(self.inbox.packets[i].second.bytes, std::to_string(i));
    }
  });
}

TEST_P(FabricContract, TransfersMatchBySenderAndTagWhicheverEndIsFirst) {
  for (const bool sends_first : {true, false}) {
    cluster_of(3).run([sends_first](Member& self) -> Future<> {
      std::vector<Future<>> transfers;
      if (self.rank > 0) {
        if (!sends_first) co_await self.inbox.holds(1);
        for (std::size_t tag = 0; tag < sizes.size(); ++tag) {
          transfers.push_back(self.fabric->send(0, tag, pattern(sizes[tag], self.rank)));
        }
        self.fabric->post(0, {});
        co_return co_await when_all(transfers);
      }
      if (sends_first) co_await self.inbox.holds(2);
      std::vector<std::pair<Rank, Buffer>> received;
      for (const Rank from : {2, 1}) {
        for (std::size_t tag = sizes.size(); tag-- > 0;) {
          received.emplace_back(from, Buffer::allocate(sizes[tag]));
          transfers.push_back(self.fabric->receive(from, tag, received.back().second));
        }
        self.fabric->post(from, {});
      }
      co_await when_all(transfers);
      for (const auto& [from, got] : received) {
        EXPECT_TRUE(same_bytes(got, pattern(got.bytes, from)));
      }
    });
  }
}

TEST_P(FabricContract, ATransferOfAnotherSizeFailsItsReceiver) {
  cluster_of(2).run([](Member& self) -> Future<> {
    for (const std::size_t bytes : {4, 16}) {
      if (self.rank == 0) {
        co_await self.fabric->send(1, bytes, pattern(bytes, 0));
      } else {
        EXPECT_THROW(co_await self.fabric->receive(0, bytes, Buffer::allocate(8)), Error);
      }
    }
  });
}

TEST_P(FabricContract, EndsPromptlyWithTransfersThatNobodyWillMatch) {
  const Buffer large = pattern(1 << 20, 0);
  {
    Cluster cluster = cluster_of(2);
    cluster.run([&](Member& self) -> Future<> {
      const Rank peer = 1 - self.rank;
      self.fabric->send(peer, 1, pattern(8, 0));
      self.fabric->send(peer, 2, large);
      self.fabric->receive(peer, 3, Buffer::allocate(8));
      self.fabric->post(peer, {});
      co_await self.inbox.holds(1);
    });
  }
  EXPECT_EQ(large.owner.use_count(), 1);
}

INSTANTIATE_TEST_SUITE_P(, FabricContract, every_network(), testing::PrintToStringParamName());

// Shared memory is left out: it notices a death only by the process's id, and these are threads.
class FabricLoss : public FabricContract {};

TEST_P(FabricLoss, FailsPendingAndLaterTransfersAndTellsTheReceiver) {
  Cluster cluster = cluster_of(2);
  std::vector<Future<>> pending;
  cluster.run([&](Member& self) -> Future<> {
    if (self.rank == 0) {
      pending = {self.fabric->receive(1, 1, Buffer::allocate(8)),
                 self.fabric->send(1, 2, Buffer::allocate(16 << 20))};
    }
    self.fabric->post(1 - self.rank, {});
    co_await self.inbox.holds(1);
    co_await self.fabric->flush();
  });
  cluster.kill(1);
  for (const Future<>& transfer : pending) {
    EXPECT_THAT(cluster.wait(transfer), HasSubstr("rank 0 lost rank 1"));
  }
  cluster.run_on(0, [](Member& self) -> Future<> {
    EXPECT_EQ(co_await self.inbox.lost.future(), 1);
    EXPECT_THROW(co_await self.fabric->send(1, 3, pattern(8, 0)), PeerError);
    EXPECT_THROW(co_await self.fabric->receive(1, 4, Buffer::allocate(8)), PeerError);
    self.fabric->post(1, {});
    co_await self.fabric->flush();
  });
}

INSTANTIATE_TEST_SUITE_P(, FabricLoss,
                         testing::Values(Network::simulated, Network::simulated_unbuffered,
                                         Network::tcp),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace stretto::detail
