// What tests/cli/test_train_watching.py cannot reach through the command.
#include <cmath>

#include <torch/torch.h>

#include "apps/train/time_breakdown.hpp"
#include "stretto/training/formats/protobuf.hpp"
#include "stretto/training/metrics/trace_file.hpp"
#include "stretto/training/summary_writer.hpp"
#include "stretto/training/trace.hpp"
#include "tests/support/ranks.hpp"
#include "tests/training/scratch.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

std::string text_of(const fs::path& file) { return std::string(MappedFile(file).bytes()); }

fs::path only_file_in(const fs::path& folder) { return fs::directory_iterator(folder)->path(); }

TEST(SummaryWriter, GoesOnAfterHalfARecordAndDropsLaterStepsOfEveryCurve) {
  testing::on_ranks(1, [](World& world) {
    const Scratch scratch;
    const fs::path folder = scratch.path() / "events";
    SummaryWriter first(world, folder);
    for (int step = 1; step <= 3; ++step) first.add_scalar("a \"b\"", step, step);
    LogFile(only_file_in(folder)).write("\x20\x01");
    for (int step = 1; step <= 3; ++step) first.add_scalars("both", {{"ended", 0.5}}, step);

    SummaryWriter second(world, folder, 2);
    second.add_scalar("a \"b\"", NAN, 2);
    second.export_scalars(scratch.put("all.json", "older"));
    EXPECT_THAT(
        text_of(scratch.path() / "all.json"),
        AllOf(HasSubstr(R"("a \"b\"", "curve": null, "steps": [1, 2], "values": [1.0, null])"),
              HasSubstr(R"("both", "curve": "ended", "steps": [1], "values": [0.5])")));

    for (const char* curve : {"", "..", "../beside"}) {
      EXPECT_THAT([&] { second.add_scalars("both", {{curve, 1}}, 3); }, refuses("names a folder"));
    }
    EXPECT_THAT([&] { second.export_scalars(folder); }, refuses("not a regular file"));
    EXPECT_THAT([&] { SummaryWriter(world, scratch.path() / "all.json"); },
                refuses("cannot be created"));
  });
}

TEST(SummaryWriter, CountsOnlyFiniteValuesAndOnOneRankAlone) {
  testing::on_ranks(2, [](World& world) {
    if (world.rank() != 0) return world.barrier();
    const auto written = [&](const at::Tensor& values) {
      const Scratch scratch;
      SummaryWriter(world, scratch.path()).add_histogram("values", values, 1);
      return text_of(only_file_in(scratch.path()));
    };
    const auto summary = [](double least, double greatest, double count, double sum) {
      return HasSubstr(
          protobuf::Message().fixed(1, least).fixed(2, greatest).fixed(3, count).fixed(4, sum));
    };
    EXPECT_THAT(written(at::tensor({-1.F, NAN, 4.F, INFINITY})), summary(-1, 4, 2, 3));
    EXPECT_THAT(written(at::full({3, 2}, 0x1p100).t()), summary(0x1p100, 0x1p100, 6, 0x6p100));
    EXPECT_THAT(written(at::zeros({600'000}, at::kLong)), summary(0, 0, 600'000, 0));
    EXPECT_THAT(written(at::full({2}, NAN)), Not(HasSubstr("values")));
    EXPECT_THAT(written(at::empty({0})), Not(HasSubstr("values")));
    world.barrier();
  });
}

TEST(Trace, HasWhatCameBetweenItsStartAndItsSaving) {
  testing::on_ranks(2, [](World& world) {
    const Scratch scratch;
    const auto mark = [&](const char* name) { const Trace::Span span(world, name); };
    mark("before");
    Trace trace(world);
    EXPECT_THAT([&] { Trace{world}; }, refuses("already"));
    if (world.rank() == 1) mark("during");
    trace.save(scratch.path() / "trace.json");
    EXPECT_THAT([&] { trace.save("again.json"); }, refuses("only once"));
    const Trace next(world);
    if (world.rank() != 0) return;
    EXPECT_THAT(text_of(scratch.path() / "trace.json"),
                AllOf(HasSubstr(R"("name":"during","pid":2)"), Not(HasSubstr("before"))));
  });
}

TEST(TraceFile, PutsAnotherHostOnTheFirstClockAndCrossingSpansOnTwoRows) {
  const RankTrace first{.slices = {{"gather", "outer", 1000, 5000},
                                   {"gather", "inner", 2000, 3000},
                                   {"gather", "crossing", 4000, 6000}},
                        .barriers = {{7000, 9000}, {9000, 9400}}};
  const RankTrace ahead{.slices = {{"gather", "far", 1'003'000, 1'004'000}},
                        .barriers = {{1'008'500, 1'009'000}, {1'009'000, 1'009'400}}};
  const RankTrace beside{.slices = {{"gather", "near", 2000, 3000}},
                         .barriers = {{8000, 8100}, {9300, 9900}}};
  EXPECT_THAT(
      trace_json({first, ahead, beside}),
      AllOf(HasSubstr(R"("outer","pid":1,"tid":4,"ts":0.0,"dur":4.0})"),
            HasSubstr(R"("inner","pid":1,"tid":4,)"), HasSubstr(R"("crossing","pid":1,"tid":5,)"),
            HasSubstr(R"("far","pid":2,"tid":6,"ts":2.0,)"),
            HasSubstr(R"("near","pid":3,"tid":7,"ts":1.0,)")));
}

TEST(TraceFile, KeepsTheTimeThatFitsForAllRanks) {
  std::deque<Span> busy;
  for (int index = 0; index < 5; ++index) {
    busy.push_back(
        {"compute", std::to_string(index), TimePoint(index * 2s), TimePoint((index * 2s) + 1s)});
  }
  const int ranks = most_traced_spans / 2;
  const std::string json =
      trace_json({share_of(busy, ranks), share_of({busy.front(), busy.back()}, ranks)});
  EXPECT_THAT(json, AllOf(HasSubstr(R"("3","pid":1)"), HasSubstr(R"("4","pid":2)"),
                          Not(HasSubstr(R"("2")")), Not(HasSubstr(R"("0")"))));
}

TEST(TimeBreakdown, CountsTheWaitsOfAStepApart) {
  TimeBreakdown time_breakdown(TimePoint(0s));
  time_breakdown.enter(Activity::passes, {TimePoint(10s), 5s});
  time_breakdown.enter(Activity::evaluation, {TimePoint(90s), 15s});
  time_breakdown.enter(Activity::other, {TimePoint(100s), 20s});
  EXPECT_EQ(time_breakdown.table(),
            "\n  starting               10.00 s  10.0%"
            "\n  forward and backward      1:10  70.0%"
            "\n  waiting for ranks      10.00 s  10.0%"
            "\n  evaluating             10.00 s  10.0%");
}

}  // namespace
}  // namespace stretto::detail
