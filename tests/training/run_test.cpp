#include <cmath>
#include <cstdio>
#include <limits>

#include "stretto/training/run/inputs.hpp"
#include "stretto/training/run/progress.hpp"
#include "stretto/training/run/record.hpp"
#include "tests/training/scratch.hpp"

namespace stretto::detail {
namespace {

TEST(Settings, ReachARankExactly) {
  const TrainSettings sent{.model = "caf\xe9 $(x)\n",
                           .data = {"a b", "c"},
                           .sharding = Sharding::zero2,
                           .stages = {3, 1},
                           .lr = 0.1 + 0.2,
                           .seed = -1};
  const std::string argument = encode_settings(sent);
  const TrainSettings received = decode_settings(argument);
  EXPECT_EQ(received.model, sent.model);
  EXPECT_EQ(settings_json(received), settings_json(sent));
  EXPECT_THROW(decode_settings("--help"), UsageError);
  EXPECT_THROW(decode_settings(argument.substr(0, argument.size() - 2)), UsageError);
}

TEST(Inputs, MustBeOnARankWhatTheyWereForTheCommand) {
  const Scratch scratch;
  scratch.put("a.txt", "abcde");
  const TrainSettings settings = checked(
      {.model = "gpt2-tiny", .data = {scratch.path()}, .steps = 1, .seq_len = 2, .global_batch = 1},
      1);
  EXPECT_EQ(open_inputs(settings).training.count(), 2);
  scratch.put("b.txt", "abc");
  EXPECT_THAT([&] { open_inputs(settings); }, refuses("has 3 samples here and now, and had 2"));
}

TEST(MicroBatch, IsARanksShareUnlessThatIsTooLarge) {
  const ModelOutline tiny = open_model("gpt2-tiny", {}).outline;
  EXPECT_EQ(micro_batch_for({.seq_len = 64, .global_batch = 7}, tiny, 2), 4);
  EXPECT_EQ(micro_batch_for({.seq_len = 64, .global_batch = 2}, tiny, 4), 1);
  EXPECT_EQ(micro_batch_for({.seq_len = 64, .global_batch = 7, .micro_batch = 5}, tiny, 2), 5);
  EXPECT_EQ(
      micro_batch_for({.seq_len = 1024, .global_batch = 512}, open_model("gpt2-xl", {}).outline, 8),
      1);
}

TEST(MicroBatch, FollowsTheDataRanksAndFillsThePipeline) {
  const ModelOutline tiny = open_model("llama-tiny", {}).outline;
  EXPECT_EQ(micro_batch_for({.seq_len = 64, .global_batch = 64, .tensor = 2}, tiny, 4), 32);
  EXPECT_EQ(micro_batch_for({.seq_len = 64, .global_batch = 64, .pipeline = 2}, tiny, 4), 4);
  EXPECT_EQ(micro_batch_for({.seq_len = 64, .global_batch = 3, .pipeline = 4}, tiny, 4), 1);
}

TEST(RunRecord, WritesNumbersExactlyAndOthersAsNull) {
  const Scratch scratch;
  RunRecord(scratch.path(), 0)
      .stepped({.step = 1,
                .loss = std::nan(""),
                .grad_norm = std::numeric_limits<double>::infinity(),
                .lr = 0.1 + 0.2,
                .skipped = true,
                .val_loss = 5e-324});
  const JsonObject line = JsonObject::read(scratch.path() / "metrics.jsonl");
  EXPECT_EQ(line.number("lr"), 0.1 + 0.2);
  EXPECT_EQ(line.number("val_loss"), 5e-324);
  EXPECT_EQ(line.boolean("skipped"), true);
  for (const char* key : {"loss", "grad_norm"}) {
    EXPECT_TRUE(line.contains(key));
    EXPECT_EQ(line.number(key), std::nullopt);
  }
}

TEST(RunRecord, HasAFolderToItselfUnlessResumed) {
  const Scratch scratch;
  const auto folder = scratch.path() / "new" / "run";
  check_run_folder(folder, false);
  EXPECT_TRUE(std::filesystem::is_empty(scratch.path()));
  const RunRecord first(folder, 0);
  EXPECT_THAT([&] { check_run_folder(folder, false); }, refuses("already holds a run"));
  check_run_folder(folder, true);
  EXPECT_THAT([&] { check_run_folder(folder / "events.jsonl" / "run", true); },
              refuses("not a folder"));
}

TEST(RunRecord, DropsLaterStepsAndHalfALineOnAResume) {
  const Scratch scratch;
  const auto path = scratch.path() / "metrics.jsonl";
  write_file(path, "{\"step\": 9, }\n{\"step\": 10, }\n{\"step\": 11, }\n{\"step\": 1");
  const RunRecord whole(scratch.path(), 11);
  EXPECT_EQ(MappedFile(path).bytes(), "{\"step\": 9, }\n{\"step\": 10, }\n{\"step\": 11, }\n");
  const RunRecord earlier(scratch.path(), 9);
  EXPECT_EQ(MappedFile(path).bytes(), "{\"step\": 9, }\n");
}

TEST(Settings, TimesAreReadAsPeopleAndSlurmWriteThem) {
  const std::map<std::string, double> good{{"90s", 90},        {"1.5h", 5400},
                                           {"1h30m", 5400},    {"2d", 172800},
                                           {"4:00:05", 14405}, {"1-01:00:00", 90000}};
  for (const auto& [text, seconds] : good)
    EXPECT_EQ(parse_time_span(text).value().seconds, seconds) << text;
  for (const char* text : {"", "20", "m", "0s", "-1h", "30m1h", "1h1h", "4:00", "1w", "nans",
                           "infs", "1e3s", "9999d"}) {
    EXPECT_FALSE(parse_time_span(text)) << text;
  }
}

std::string progress_of_100_steps(bool on_terminal) {
  const Scratch scratch;
  const auto path = scratch.path() / "output";
  std::FILE* output = std::fopen(path.c_str(), "w");
  if (output == nullptr) return "";
  Progress progress({.steps = 100, .seq_len = 8, .global_batch = 2}, output, on_terminal);
  for (int step = 1; step <= 100; ++step)
    progress.stepped({.step = step, .loss = 2, .step_seconds = 1});
  progress.quote("a\x1b[2J\r\xff");
  std::fclose(output);
  return std::string(MappedFile(path).bytes());
}

TEST(Progress, RedrawsALineOnlyOnATerminal) {
  const std::string plain = progress_of_100_steps(false);
  EXPECT_THAT(plain, testing::StartsWith(
                         "step   1/100  loss 2.0000  lr 0.00e+00  16 tokens/s  1:39 left\n"));
  EXPECT_THAT(plain, testing::EndsWith("\na[2J\uFFFD\n"));
  EXPECT_EQ(std::ranges::count(plain, '\n'), 22);
  EXPECT_EQ(plain.find_first_of("\r\x1b"), plain.npos);

  const std::string live = progress_of_100_steps(true);
  EXPECT_EQ(std::ranges::count(live, '\n'), 22);
  EXPECT_EQ(std::ranges::count(live, '\r'), 99);
  EXPECT_THAT(
      live, testing::HasSubstr("[========>       ]  51/100  loss 2.0000  16 tokens/s  0:49 left"));
}

}  // namespace
}  // namespace stretto::detail
