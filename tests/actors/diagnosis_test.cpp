#include <gmock/gmock.h>

#include "stretto/actors/diagnosis/flight_record_server.hpp"
#include "stretto/actors/diagnosis/stall_analysis.hpp"
#include "stretto/actors/diagnosis/work_time.hpp"
#include "tests/actors/simulated_job.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;

class Diagnosis : public testing::Test {
 protected:
  Diagnosis() {
    job.join_all();
    for (Rank rank = 0; rank < 4; ++rank) {
      job.ranks.at(rank).membership->observe([this, rank] { return recorders[rank].read(); });
    }
  }

  /// These ranks make the group's next call, which stays open.
  void call(const std::vector<Rank>& ranks, const std::vector<Rank>& group, const std::string& what,
            bool is_logged = true) {
    for (const Rank rank : ranks) {
      recorders[rank].begin(std::hash<std::string>()(what), group, is_logged, what);
      recorders[rank].set_waiting(true);
    }
  }

  std::string stall(Rank rank) {
    job.ranks.at(rank).membership->report(std::make_exception_ptr(StallError("it waited")));
    return job.finish().report;
  }

  /// Two rounds of steps, in which a rank's work takes `work(rank, step)`.
  std::string work_time(const std::function<Duration(Rank, int)>& work, int stages = 1,
                        const std::array<int, 4>& microbatches = {1, 1, 1, 1}) {
    std::vector<WorkTimer> meters;
    meters.reserve(4);
    for (Rank rank = 0; rank < 4; ++rank) {
      meters.emplace_back(PeerGroup{static_cast<std::uint64_t>(rank % stages), 4 / stages});
    }
    for (int step = 1; step <= 2 * WorkTime::steps; ++step) {
      for (Rank rank = 0; rank < 4; ++rank) {
        const auto work_time = meters[rank].add(step, work(rank, step), microbatches[rank]);
        if (work_time) job.ranks.at(rank).membership->report_work_time(*work_time);
      }
      job.simulation.run_for(1s);
    }
    return job.console.err;
  }

  const std::vector<Rank> all{0, 1, 2, 3};
  std::array<FlightRecorder, 4> recorders;
  SimulatedJob job{1, {.hosts = {{"a", 2}, {"b", 2}}}};
};

TEST_F(Diagnosis, TheLaggardIsAtTheEndOfAChainOfWaits) {
  call({0}, {0, 1}, "first");
  call({1}, {1, 2}, "second");
  call({2}, {2, 3}, "third");
  EXPECT_EQ(stall(0),
            "the job has stalled for 600 s: rank 3 (b) has not reached third, where rank 2 waits; "
            "see --stall-timeout");
}

TEST_F(Diagnosis, APrefetchExcusesNoRankAndAMeetingTellsLessThanACall) {
  call({1}, all, "prefetch");
  recorders[1].set_waiting(false);
  call({0, 2}, {0, 2, 1}, "reduce");
  call({0, 2, 3}, all, "meeting", false);
  EXPECT_THAT(stall(1), testing::HasSubstr("s: rank 1 (a) has not reached reduce, where ranks 0, 2 "
                                           "wait; it last called prefetch; see"));
}

TEST_F(Diagnosis, RanksThatWaitForEachOtherAreBothNamed) {
  call({0}, {0, 3}, "this");
  call({3}, {0, 3}, "that");
  EXPECT_THAT(stall(0), testing::AllOf(testing::HasSubstr("rank 0 (a) has not reached that"),
                                       testing::HasSubstr("rank 3 (b) has not reached this")));
}

TEST_F(Diagnosis, ACallThatAllHaveReachedBlamesNone) {
  call(all, all, "reduce");
  EXPECT_THAT(stall(2),
              testing::StartsWith("rank 2 (b) failed: it waited; every rank has reached"));
}

TEST_F(Diagnosis, ARankThatFreezesJustBeforeAStallIsNamed) {
  call({0, 1, 3}, all, "reduce");
  job.simulation.freeze(job.rank_map.node_of_rank(2));
  EXPECT_THAT(stall(0),
              testing::HasSubstr("rank 2 (b) did not answer, and ranks 0, 1, 3 wait in reduce"));
}

TEST_F(Diagnosis, TheReportOfASilenceSaysWhereTheOthersWait) {
  call({0, 1}, all, "reduce");
  const TimePoint start = job.simulation.now();
  for (const Rank rank : {2, 3}) job.simulation.freeze(job.rank_map.node_of_rank(rank));
  EXPECT_THAT(job.finish().report,
              testing::EndsWith("see --heartbeat-timeout; ranks 0, 1 wait for it in reduce"));
  EXPECT_LT(job.simulation.now() - start, 12s);
}

TEST(CutLink, IsFoundWithinTheTimeoutAndOneBeatAndNamesTheHost) {
  for (int seed = 0; seed < 50; ++seed) {
    SimulatedJob job(seed, {.hosts = {{"a", 1}, {"b", 2}}});
    job.simulation.run_for(seed * 37ms);  // The agent and the ranks beat at different times.
    job.join_all();
    job.simulation.run_for(seed * 53ms);
    for (const Rank node :
         {RankMap::node_of_agent(1), job.rank_map.node_of_rank(1), job.rank_map.node_of_rank(2)}) {
      job.simulation.cut(control::coordinator_node, node);
    }
    job.simulation.run_for(10s + beat_interval(10s) + 20ms);
    EXPECT_THAT(message_of(job.ranks.at(0).membership->aborted().error()),
                testing::StartsWith("the agent on b has been silent for 10 s"));
  }
}

TEST_F(Diagnosis, ARankThatIsAlwaysSlowIsNamedOnce) {
  EXPECT_EQ(work_time([](Rank rank, int) { return rank == 2 ? 1500ms : 1000ms; }, 2),
            "stretto: warning: rank 2 (b) is slow, and the others wait for it: in each of steps 1 "
            "to 20 its own work took 1.5 s or more, where its peers' took 1 s\n");
}

TEST_F(Diagnosis, AHeavyStageIsNotSlow) {
  EXPECT_EQ(work_time([](Rank rank, int) { return rank % 2 == 1 ? 3s : 1s; }, 2), "");
}

TEST_F(Diagnosis, ARankWithMoreMicrobatchesIsNotSlow) {
  EXPECT_EQ(work_time([](Rank rank, int) { return rank == 0 ? 2s : 1s; }, 1, {2, 1, 1, 0}), "");
}

TEST_F(Diagnosis, ARankThatIsOftenOrBarelySlowIsNotNamed) {
  EXPECT_EQ(work_time([](Rank rank, int step) {
              if (rank == 0) return step % 10 == 0 ? 10ms : 5000ms;
              return rank == 1 ? 40ms : 10ms;
            }),
            "");
}

}  // namespace
}  // namespace stretto::detail
