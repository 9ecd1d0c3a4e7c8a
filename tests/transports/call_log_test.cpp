// Ranks that differ, leave or stall get an error that says so; ranks without work can follow.
#include <atomic>

#include "tests/transports/cluster.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::HasSubstr;

Future<> sum_floats(Member& self, const Group& group, std::size_t count, std::string label = "") {
  return self.collectives
      ->all_reduce(group, buffer_of(std::vector<float>(count)), DType::float32, Reduction::sum,
                   {std::move(label)})
      .done();
}

LogEntry entry_of(std::string value, Rank origin) {
  return {.value = std::move(value), .origin = origin};
}

class CallLogContract : public testing::TestWithParam<Network> {};

TEST_P(CallLogContract, DifferentCallsNameBothRanks) {
  EXPECT_THAT(Cluster(GetParam(), 2).attempt([](Member& self) {
    return self.rank == 0 ? self.collectives->barrier(self.everyone(), {})
                          : sum_floats(self, self.everyone(), 8);
  }),
              Each("ranks diverged: rank 1 called all_reduce of 8 float32 where rank 0 called "
                   "barrier"));
}

TEST_P(CallLogContract, EntriesAreDescribedOnlyOnceTheyDiffer) {
  std::atomic<int> descriptions = 0;
  Cluster cluster(GetParam(), 2);
  cluster.run([&](Member& self) -> Future<> {
    // The ranks word their entries differently, which must make no difference.
    self.call_log().set_describer([&descriptions, rank = self.rank](const std::string& value) {
      ++descriptions;
      return (rank == 0 ? "took step " : "made step ") + value;
    });
    for (int step = 0; step < 10; ++step) {
      self.call_log().record({0, 1}, entry_of(std::to_string(step), self.rank));
      co_await sum_floats(self, self.everyone(), 8);
    }
    co_await self.call_log().verified();
  });
  EXPECT_EQ(descriptions, 0);

  EXPECT_THAT(
      cluster.attempt([](Member& self) {
        self.call_log().record({0, 1}, entry_of(std::to_string(10 + self.rank), self.rank));
        return self.call_log().verified();
      }),
      testing::ElementsAre("ranks diverged: rank 1 took step 11 where rank 0 took step 10",
                           "ranks diverged: rank 1 made step 11 where rank 0 made step 10"));
}

TEST_P(CallLogContract, ARankWithoutADescriberReportsTheWordsThatCameWithTheEntry) {
  EXPECT_THAT(Cluster(GetParam(), 2).attempt([](Member& self) {
    if (self.rank == 0) return self.collectives->barrier(self.everyone(), {});
    self.call_log().record({0, 1}, {.origin = 1, .fallback_description = "made an engine"});
    return self.call_log().verified();
  }),
              Each("ranks diverged: rank 1 made an engine where rank 0 called barrier"));
}

TEST_P(CallLogContract, CallsThatDifferOnlyInLabelExchangeNoBytes) {
  Cluster(GetParam(), 2).run([](Member& self) -> Future<> {
    const Buffer whole = buffer_of<int>({self.rank, self.rank});
    const Buffer shard = whole.slice(sizeof(int) * self.rank, sizeof(int));
    EXPECT_THROW(co_await self.collectives->all_gather(self.everyone(Lane::gather), shard, whole,
                                                       DType::int32, {std::to_string(self.rank)}),
                 Error);
    EXPECT_THAT(values_of<int>(whole), Each(self.rank));
  });
}

TEST_P(CallLogContract, OnlyGatherAndReduceResultsComeBeforeTheirMatch) {
  Cluster cluster(GetParam(), 2);
  const Promise<> release;
  cluster.run([&](Member& self) -> Future<> {
    if (self.rank == 1) co_await release.future();
    // An empty call moves nothing, so only the call log can hold it.
    co_await sum_floats(self, self.everyone(Lane::reduce), 0);
    const Future<> general = sum_floats(self, self.everyone(), 0);
    const Future<> verified = self.call_log().verified();
    if (self.rank == 0) {
      co_await self.scope.sleep(1ms);
      EXPECT_FALSE(general.ready() || verified.ready());
      release.fulfil();
    }
    co_await when_all({general, verified});
  });
}

TEST_P(CallLogContract, ExchangesOfDifferentSizesAreNamed) {
  EXPECT_THAT(Cluster(GetParam(), 2).attempt([](Member& self) {
    if (self.rank == 0) {
      return self.collectives->exchange(self.everyone(), {{1, pattern(4, 0)}}, {}, {}).done();
    }
    return self.collectives->exchange(self.everyone(), {}, {{0, pattern(8, 0)}}, {}).done();
  }),
              Each(HasSubstr("8 bytes from rank 0 to rank 1 where rank 0 called exchange of 4")));
}

TEST_P(CallLogContract, ACallAfterAnyMemberLeftFailsWhateverTheOthersDo) {
  for (const Group& group : {Group{{0, 1, 2, 3}}, Group{{0, 2}}}) {
    Cluster cluster(GetParam(), 4);
    cluster.run([](Member& self) { return self.collectives->barrier(self.everyone(), {}); });
    cluster.run_on(0, [](Member& self) { return self.collectives->close(); });
    EXPECT_EQ(cluster.wait(cluster.start(
                  2, [&](Member& self) { return self.collectives->barrier(group, {}); })),
              "ranks diverged: rank 2 called barrier where rank 0 left the job");
  }
}

TEST_P(CallLogContract, ARankMayStayInSomeGroupsAsItLeavesTheOthers) {
  Cluster cluster(GetParam(), 3);
  cluster.run([](Member& self) {
    if (self.rank == 0) self.collectives->leave_all_but({self.everyone().members});
    return self.collectives->barrier(self.everyone(), {});
  });
  EXPECT_EQ(cluster.wait(cluster.start(
                2, [](Member& self) { return self.collectives->barrier(Group{{0, 2}}, {}); })),
            "ranks diverged: rank 2 called barrier where rank 0 left the job");
}

TEST_P(CallLogContract, JoinsStandOutsideIt) {
  Cluster(GetParam(), 3).run([](Member& self) -> Future<> {
    Future<> join;
    if (self.rank == 0) join = sum_floats(self, self.everyone(Lane::uneven_join), 1);
    co_await self.collectives->barrier(self.everyone(), {});
    if (self.rank != 0) join = sum_floats(self, self.everyone(Lane::uneven_join), 1);
    co_await join;
    EXPECT_EQ(self.call_log().position(self.everyone().members), 1);
    co_await self.collectives->close();
    EXPECT_THROW(self.collectives->barrier(self.everyone(), {}), UsageError);
    co_await self.collectives->barrier(self.everyone(Lane::uneven_join), {});
  });
}

TEST_P(CallLogContract, IdleRanksFollowAWorkingOneUntilItLeaves) {
  Cluster(GetParam(), 4).run([](Member& self) -> Future<> {
    const Group all = self.everyone(Lane::gather);
    for (std::size_t count = 1; count <= 5; ++count) {
      LogEntry entry = entry_of(std::to_string(count), 2);
      if (self.rank != 2) entry = co_await self.call_log().peek(all.members);
      EXPECT_EQ(entry.origin, 2);
      self.call_log().record(all.members, entry);
      co_await sum_floats(self, all, std::stoul(entry.value));
    }
    if (self.rank != 2) {
      const LogEntry last = co_await self.call_log().peek(all.members);
      EXPECT_EQ(last.kind, LogEntry::Kind::departure);
      EXPECT_EQ(last.origin, 2);
    }
    co_await self.collectives->close();
  });
}

TEST_P(CallLogContract, TheSystemsFirstCauseEndsEveryWaitAndEveryLaterCall) {
  Cluster cluster(GetParam(), 2);
  std::vector<Future<>> waits;
  cluster.run_on(0, [&](Member& self) -> Future<> {
    const Group all = self.everyone();
    const auto wait_for_everything = [&] {
      waits.insert(waits.end(), {sum_floats(self, all, 8), self.call_log().verified(),
                                 self.call_log().peek(all.members).done()});
    };
    wait_for_everything();
    self.system->fail(std::make_exception_ptr(Error("first")));
    self.system->fail(std::make_exception_ptr(Error("second")));
    EXPECT_THROW(co_await waits.front(), Error);
    wait_for_everything();
    waits.push_back(self.collectives->close());
  });
  for (const Future<>& wait : waits) EXPECT_EQ(cluster.wait(wait), "first");
}

TEST_P(CallLogContract, AStallNamesTheCallAndItsPeer) {
  Cluster cluster(GetParam(), 2, {.stall_timeout = 50ms});
  EXPECT_EQ(cluster.wait(cluster.start(
                1, [](Member& self) { return sum_floats(self, self.everyone(), 8, "loss"); })),
            "rank 1 waited 0.05 s in all_reduce of 8 float32 for \"loss\" with rank 0; rank 0 has "
            "not done anything there");
}

INSTANTIATE_TEST_SUITE_P(, CallLogContract, every_network(), testing::PrintToStringParamName());

TEST(Stall, SaysWhatTheNeighbourLastDid) {
  Cluster cluster(Network::simulated, 2, {.stall_timeout = 10s});
  cluster.run([](Member& self) { return self.collectives->barrier(self.everyone(), {}); });
  cluster.simulation().freeze(0);
  EXPECT_EQ(
      cluster.wait(cluster.start(1,
                                 [](Member& self) {
                                   self.call_log().set_describer(
                                       [](const std::string& value) { return "took a " + value; });
                                   self.call_log().record({0, 1}, entry_of("step", 1));
                                   return self.call_log().verified();
                                 })),
      "rank 1 waited 10 s for rank 0 after it took a step; rank 0 is behind, and last called "
      "barrier");
}

TEST(Stall, IsNotOneWhileOtherCallsComplete) {
  Cluster(Network::simulated, 2, {.stall_timeout = 10s}).run([](Member& self) -> Future<> {
    const Group join = self.everyone(Lane::uneven_join);
    const Future<> met = self.rank == 0 ? self.collectives->barrier(join, {}) : Future<>();
    for (int step = 0; step < 5; ++step) {
      co_await self.scope.sleep(9s);
      co_await self.collectives->barrier(self.everyone(), {});
    }
    co_await (self.rank == 0 ? met : self.collectives->barrier(join, {}));
  });
}

TEST(Loss, FailsTheCallThatWaitsForThatRank) {
  Cluster cluster(Network::simulated, 2);
  const Future<> call =
      cluster.start(0, [](Member& self) { return sum_floats(self, self.everyone(), 100'000); });
  cluster.kill(1);
  EXPECT_EQ(cluster.wait(call), "rank 0 lost rank 1: it was killed");
}

TEST(FlightRecorder, DescribesCallsOnlyWhenItIsRead) {
  int descriptions = 0;
  FlightRecorder recorder([&](const std::string& value) {
    ++descriptions;
    return "call " + value;
  });
  recorder.begin(0, {0, 1}, true, "a");
  recorder.end(0);
  recorder.begin(0, {0, 1}, true, "b");
  EXPECT_EQ(descriptions, 0);
  EXPECT_EQ(recorder.read().open.at(0).what, "call b");
}

TEST(CollectivesDeathTest, ACallFromAnotherThreadAborts) {
  // A forked child could not use UCX, whose own thread it would lack.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto off_the_loop = [](const std::function<void(Member&)>& misuse) {
    Cluster cluster(Network::shared_memory, 1);
    Member* member = nullptr;
    cluster.run([&](Member& self) {
      member = &self;
      return Future<>();
    });
    misuse(*member);
  };
  EXPECT_DEATH(off_the_loop([](Member& self) { self.collectives->barrier(self.everyone(), {}); }),
               "collectives.cpp.*only the thread that runs a loop");
  EXPECT_DEATH(off_the_loop([](Member& self) { self.call_log().record({0}, {}); }),
               "call_log.cpp.*only the thread that runs a loop");
}

TEST(CallLog, IsBounded) {
  Cluster cluster(Network::simulated, 2);
  EXPECT_THAT(cluster.wait(cluster.start(0,
                                         [](Member& self) {
                                           for (int i = 0; i < 300'000; ++i) {
                                             self.call_log().record({0, 1}, {});
                                           }
                                           return self.call_log().verified();
                                         })),
              HasSubstr("calls apart"));
}

}  // namespace
}  // namespace stretto::detail
