#include "stretto/actors/snapshots/snapshot_store.hpp"
#include "tests/actors/played_host.hpp"
#include "tests/transports/cluster.hpp"

namespace stretto::detail {
namespace {

// Hosts whose memory lasts from one generation of ranks to the next.
class SnapshotsTest : public testing::Test {
 protected:
  using Program = std::function<Future<>(Snapshots&, Rank)>;

  SnapshotsTest() {
    for (auto& host : hosts) {
      host = std::make_shared<HeapRegions>();
      host->regions.resize(std::size_t{3} * regions_per_rank);
    }
  }

  // `host_of` has each rank's host. Ranks that are equal modulo `parts` keep snapshots together.
  void run(const std::vector<int>& host_of, const Program& program, int parts = 1) {
    const int size = static_cast<int>(host_of.size());
    Cluster cluster(Network::simulated_unbuffered, size);
    cluster.run([&](Member& self) -> Future<> {
      const int host = host_of[self.rank];
      const auto first = std::ranges::find(host_of, host) - host_of.begin();
      const RankPosition place{self.rank, size, self.rank - static_cast<int>(first),
                               static_cast<int>(std::ranges::count(host_of, host)), host};
      std::vector<Rank> members;
      for (Rank rank = self.rank % parts; rank < size; rank += parts) members.push_back(rank);
      const auto snapshots =
          make_snapshots(*self.collectives, hosts.at(host), place, members, restarts);
      co_await program(*snapshots, self.rank);
    });
    ++restarts;
  }

  // Rank 0's is empty, and the others' take more than one piece to copy.
  static Buffer file_of(Rank rank, std::int64_t step) {
    return pattern(rank == 0 ? 0 : (std::size_t{2} << 20) + rank, (step * 100) + rank);
  }

  static Future<std::byte*> save(Snapshots& snapshots, Rank rank, std::int64_t step) {
    const Buffer bytes = file_of(rank, step);
    const Buffer file = (co_await snapshots.begin(bytes.bytes)).value();
    std::copy_n(bytes.data, bytes.bytes, file.data);
    co_await snapshots.commit(step);
    co_return file.data;
  }

  std::array<std::shared_ptr<HeapRegions>, 3> hosts;
  int restarts = 0;
};

TEST_F(SnapshotsTest, OneRankFindsEveryFileAndThenFreesWhatOthersLeft) {
  run({0, 1, 1, 1},
      [](Snapshots& snapshots, Rank rank) { return save(snapshots, rank, 7).done(); });
  run({1}, [&](Snapshots& snapshots, Rank /*rank*/) -> Future<> {
    const Snapshot found = (co_await snapshots.recover()).value();
    EXPECT_EQ(found.step, 7);
    EXPECT_EQ(found.files, 4);
    EXPECT_EQ(found.here.size(), 4);
    for (const auto& [number, file] : found.here) EXPECT_TRUE(same_bytes(file, file_of(number, 7)));
    co_await save(snapshots, 1, 8);
    EXPECT_EQ((co_await snapshots.recover_up_to(7)).value().here.size(), 4);
    co_await snapshots.recover();
    co_await save(snapshots, 1, 9);
  });
  for (const Buffer& region : std::span(hosts[1]->regions).subspan(2)) EXPECT_EQ(region.bytes, 0);
}

TEST_F(SnapshotsTest, NoneIsFoundIfTwoNeighboursAreGone) {
  run({0, 1, 2}, [](Snapshots& snapshots, Rank rank) { return save(snapshots, rank, 7).done(); });
  run({0}, [](Snapshots& snapshots, Rank /*rank*/) -> Future<> {
    EXPECT_FALSE(co_await snapshots.recover());
  });
}

TEST_F(SnapshotsTest, MemoryIsReusedAndOneFullHostStopsAllFromTakingMore) {
  run({0, 0, 1}, [&](Snapshots& snapshots, Rank rank) -> Future<> {
    const std::byte* first = co_await save(snapshots, rank, 1);
    EXPECT_NE(co_await save(snapshots, rank, 2), first);
    hosts[1]->free = 0;
    EXPECT_EQ(co_await save(snapshots, rank, 3), first);
    EXPECT_FALSE(co_await snapshots.begin(std::size_t{3} << 20));
    EXPECT_THROW(snapshots.commit(4).get(), UsageError);
    EXPECT_EQ((co_await snapshots.recover()).value().step, 3);
  });
}

TEST_F(SnapshotsTest, PartsOfAJobShareHostsButNoSnapshots) {
  const std::vector<int> layout{0, 0, 1, 1};
  run(
      layout,
      [](Snapshots& snapshots, Rank rank) { return save(snapshots, rank, 1 + (rank % 2)).done(); },
      2);
  run(
      layout,
      [](Snapshots& snapshots, Rank rank) -> Future<> {
        const Snapshot found = (co_await snapshots.recover()).value();
        EXPECT_EQ(found.step, 1 + (rank % 2));
        EXPECT_TRUE(same_bytes(found.here.at(rank / 2), file_of(rank, found.step)));
      },
      2);
  run(layout, [](Snapshots& snapshots, Rank /*rank*/) -> Future<> {
    EXPECT_FALSE(co_await snapshots.recover());
  });
}

}  // namespace
}  // namespace stretto::detail
