// Schedules and partitions as data, with no rank running.
#include <gmock/gmock.h>

#include "stretto/runtime/error.hpp"
#include "stretto/strategies/mesh/partition.hpp"
#include "stretto/strategies/pipeline/timetable.hpp"

namespace stretto::detail {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using enum PipelineSchedule;

// A rank's forward takes 1 and its backward 2, however many chunks it has.
double length_of(PipelineSchedule schedule) {
  const TaskOrder order = order_tasks({.ranks = 4, .schedule = schedule}, 8, /*trains=*/true);
  const double share = 4.0 / order.stages;
  return time_tasks(order, std::vector(order.stages, StageCost{share, share, share})).length;
}

TEST(Schedules, FourRanksTakeThePublishedTimesForEightMicrobatches) {
  EXPECT_EQ(length_of(gpipe), 33);
  EXPECT_EQ(length_of(one_f_one_b), 33);
  EXPECT_EQ(length_of(interleaved), 28.5);
  EXPECT_LE(length_of(zero_bubble), 27);
  EXPECT_GE(length_of(zero_bubble), 24);
}

TEST(Schedules, OnlyGpipeHoldsMoreMicrobatchesThanThereAreStages) {
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(most_in_flight(order_tasks({4, gpipe}, 20, true), rank), 20);
    EXPECT_EQ(most_in_flight(order_tasks({4, one_f_one_b}, 20, true), rank), 4 - rank);
    EXPECT_LE(most_in_flight(order_tasks({4, zero_bubble}, 20, true), rank), 4);
  }
}

void expect_complete(const PipelineOptions& pipeline, int microbatches, bool trains) {
  const TaskOrder order = order_tasks(pipeline, microbatches, trains);
  std::set<Task> distinct;
  std::size_t count = 0;
  for (const StageProgram& program : write_programs(order)) {
    for (const StageAction& action : program) {
      if (action.verb != StageAction::Verb::compute) continue;
      distinct.insert(action.task);
      ++count;
    }
  }
  const int passes = trains ? 2 + (order.splits_backward ? 1 : 0) : 1;
  EXPECT_EQ(count, passes * order.stages * microbatches);
  EXPECT_EQ(distinct.size(), count);
}

TEST(Schedules, EverySmallOneRunsToItsEndOnATransportThatBuffersNothing) {
  for (const PipelineSchedule schedule : {gpipe, one_f_one_b, interleaved, zero_bubble}) {
    for (int ranks = 1; ranks <= 6; ++ranks) {
      for (int chunks = 1; chunks <= (schedule == interleaved ? 4 : 1); ++chunks) {
        for (int microbatches = 0; microbatches <= 20; ++microbatches) {
          expect_complete({ranks, schedule, chunks}, microbatches, /*trains=*/true);
          expect_complete({ranks, schedule, chunks}, microbatches, /*trains=*/false);
        }
      }
    }
  }
}

TEST(Schedules, TheCheckFindsTwoStagesThatBothSendFirst) {
  const TaskOrder order = order_tasks({.ranks = 2}, 2, /*trains=*/true);
  std::vector<StageProgram> programs = write_programs(order);
  // The last stage now takes its second input only after it has sent its first gradient.
  StageProgram& last = programs[1];
  const auto receive = std::ranges::find(last, Task{Task::Pass::forward, 1, 1}, &StageAction::task);
  const auto send = std::ranges::find(last, StageAction::Verb::send, &StageAction::verb);
  ASSERT_LT(receive, send);
  std::rotate(receive, receive + 1, send + 1);
  EXPECT_THAT([&] { check_programs(order, programs); },
              ThrowsMessage<Error>(AllOf(HasSubstr("rank 0 waits at to send"),
                                         HasSubstr("rank 1 waits at to send"))));
}

TEST(Partition, StagesAreBalancedByCostOrGivenByHand) {
  EXPECT_THAT(split_into_stages({0, 1, 1, 1, 1, 1, 1, 4}, {.ranks = 3}), ElementsAre(4, 3, 1));
  EXPECT_THAT(split_into_stages({1, 1, 1}, {.ranks = 2, .blocks_per_stage = {1, 2}}),
              ElementsAre(1, 2));
  EXPECT_THAT([] { split_into_stages({1, 1, 1}, {2, interleaved}); },
              ThrowsMessage<UsageError>(HasSubstr("4 stages need a block each")));
  EXPECT_THAT([] { split_into_stages({1, 1, 1}, {.ranks = 2, .blocks_per_stage = {1, 1}}); },
              ThrowsMessage<UsageError>(HasSubstr("add up to 3")));
}

TEST(Partition, TensorGroupsStayInsideHostsWhereTheyFit) {
  EXPECT_THAT(arrange({0, 0, 1, 1}, 2), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(arrange({0, 0, 0, 1, 1, 1}, 2), ElementsAre(0, 1, 2, 5, 3, 4));
  EXPECT_THAT(arrange({0, 1, 0, 1}, 2), ElementsAre(0, 2, 1, 3));
}

}  // namespace
}  // namespace stretto::detail
