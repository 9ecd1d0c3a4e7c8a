#include <cmath>
#include <cstdio>
#include <limits>

#include <nlohmann/json.hpp>

#include "apps/settings/inputs.hpp"
#include "apps/settings/record.hpp"
#include "apps/train/defaults.hpp"
#include "apps/train/divergence.hpp"
#include "apps/train/progress.hpp"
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
  EXPECT_THROW(decode_settings(R"({"unknown":1,)" + argument.substr(1)), UsageError);
}

TEST(Settings, FitOneArgumentWhateverTheirBytes) {
  constexpr std::size_t max_argument_bytes = std::size_t{128} << 10;
  for (int byte = 0; byte < 256; ++byte) {
    const auto text = [&](std::size_t size) { return std::string(size, static_cast<char>(byte)); };
    const TrainSettings sent{.model = text(1000),
                             .data = {text(24'000)},
                             .val_data = {text(24'000)},
                             .out = text(1000),
                             .prompt = text(10'000)};
    const std::string argument = encode_settings(sent);
    EXPECT_LT(argument.size(), max_argument_bytes) << byte;
    EXPECT_EQ(argument.find('\0'), argument.npos);
    EXPECT_TRUE(decode_settings(argument).data == sent.data) << byte;
  }
}

class Resume : public testing::Test {
 protected:
  Resume() {
    std::filesystem::create_directories(scratch.path() / "data");
    std::filesystem::create_directories(scratch.path() / "model");
    scratch.put("data/caf\xe9.txt", "abcde");
    scratch.put("model/config.json", open_model("gpt2-tiny", {}).config.dump());
    scratch.put("model/tokenizer.model", std::string("\0\xff", 2));
    const Pins pins = pin_inputs(settings, open_model(settings.model, {}), remarks);
    saved.pins.model = {pins.model.folder, pins.model.config};
    parse_pins(format_pins(pins), "a checkpoint", saved.pins);
  }

  Pins resume() { return pins_for_resume(settings, saved, remarks); }

  const Scratch scratch;
  TrainSettings settings{.model = scratch.path() / "model",
                         .data = {scratch.path() / "data"},
                         .data_format = DataFormat::text};
  SavedInputs saved{.is_pinned = true};
  std::vector<std::string> remarks;
};

TEST_F(Resume, IsNotDisturbedByMoreDataOrByLosingTheModel) {
  scratch.put("data/caf\xe9.txt", "abcde and more");
  scratch.put("data/new.gz", "\x1f\x8b");
  std::filesystem::remove_all(settings.model);
  const Pins pins = resume();
  ASSERT_EQ(pins.training.files.size(), 1);
  EXPECT_EQ(pins.training.files[0].tokens, 5);
  EXPECT_EQ(pins.model.sidecars.at("tokenizer.model"), std::string("\0\xff", 2));
  EXPECT_EQ(remarks.size(), 2);
}

TEST_F(Resume, FollowsInputsThatHaveMoved) {
  for (const std::string name : {"data", "model"})
    std::filesystem::rename(scratch.path() / name, scratch.path() / (name + "-2"));
  settings.model += "-2";
  settings.data[0] += "-2";
  EXPECT_THAT(resume().training.files[0].path, testing::HasSubstr("data-2"));
  EXPECT_THAT(remarks, testing::IsEmpty());
  scratch.put("data-2/a.txt", "more");
  EXPECT_EQ(resume().training.files.size(), 1);
}

TEST_F(Resume, TakesOtherInputsOnlyWhenAsked) {
  const auto expect_refusal = [&](const char* why) {
    EXPECT_THAT([&] { resume(); }, refuses(why));
    settings.change_inputs = true;
    saved.pins = resume();
    settings.change_inputs = false;
    EXPECT_NO_THROW(resume());
  };
  scratch.put("data/caf\xe9.txt", "abXde");
  expect_refusal("has changed");
  settings.data.push_back(scratch.put("other.txt", "abc"));
  expect_refusal("--data is not what this run began with");
  settings.val_data = {settings.data.back()};
  expect_refusal("--val-data names files that this run trains on");
  scratch.put("model/tokenizer.model", "another");
  expect_refusal("differs in tokenizer.model");
  scratch.put("model/config.json", open_model("gpt2-tiny", {}).config.with("n_head", 2).dump());
  expect_refusal("n_head");
}

TEST(Divergence, IsNeitherOneBadBatchNorTheLossScaleFindingItsLevel) {
  Divergence run;
  std::int64_t step = 0;
  const auto take = [&](double loss, bool skipped, bool scales_loss = false) {
    run.stepped({.step = ++step, .loss = loss, .skipped = skipped}, scales_loss, 256);
  };
  for (int count = 0; count < 5; ++count) take(6, true, true);
  EXPECT_TRUE(run.is_sound());
  take(5, false);
  take(NAN, true);
  EXPECT_FALSE(run.is_sound());
  EXPECT_EQ(run.at_end(step, 5), std::nullopt);
  take(59, false);
  EXPECT_NE(run.at_end(step, 61), std::nullopt);
  EXPECT_NE(run.at_end(step, NAN), std::nullopt);
  const std::int64_t ruinous = step;
  while (!run.midway(step)) take(1e6, false);
  EXPECT_EQ(step, ruinous + 50);
  EXPECT_EQ(run.last_good(step), ruinous - 1);
}

std::int64_t micro_batch_for(TrainSettings settings, const ModelOutline& model, int ranks,
                             const std::optional<Gpus>& gpus = {}) {
  choose_defaults(settings, model, ranks, gpus);
  return settings.micro_batch.value();
}

TEST(MicroBatch, OnAGpuFollowsTheFreeMemoryAndTheType) {
  const auto on = [](double free_bytes, const char* model, TrainSettings settings) {
    return micro_batch_for(settings, open_model(model, {}).outline, 1, Gpus{"", true, free_bytes});
  };
  EXPECT_EQ(on(80e9, "gpt2", {.seq_len = 1024, .global_batch = 64}), 64);
  TrainSettings llama{.seq_len = 2048, .global_batch = 720};
  const std::int64_t roomy = on(80e9, "llama-1b", llama);
  EXPECT_GE(roomy, 8);
  EXPECT_THAT(on(50e9, "llama-1b", llama), testing::AllOf(testing::Gt(1), testing::Lt(roomy / 2)));
  EXPECT_EQ(on(16e9, "llama-1b", llama), 1);
  llama.precision = Precision::fp32;
  EXPECT_NEAR(on(80e9, "llama-1b", llama), roomy / 2., 1);
}

TEST(Defaults, AFlagWinsOverWhatIsStoredAndThatOverTheDevice) {
  const ModelOutline tiny = open_model("gpt2-tiny", {}).outline;
  const auto chosen = [&](TrainSettings settings, const std::optional<Gpus>& gpus,
                          const std::optional<StoredChoices>& stored = {}) {
    settings.seq_len = settings.global_batch = 8;
    choose_defaults(settings, tiny, 1, gpus, stored);
    return std::tuple(*settings.precision, *settings.tf32, *settings.micro_batch);
  };
  using enum Precision;
  const Gpus modern{"new", true, 80e9};
  EXPECT_EQ(chosen({}, std::nullopt), std::tuple(fp32, false, 8));
  EXPECT_EQ(chosen({}, modern), std::tuple(bf16, false, 8));
  EXPECT_EQ(chosen({}, Gpus{"old", false, 16e9}), std::tuple(fp32, false, 8));
  EXPECT_EQ(chosen({.tf32 = true}, modern), std::tuple(fp32, true, 8));
  EXPECT_EQ(chosen({}, modern, StoredChoices{fp32, true, 3}), std::tuple(fp32, true, 3));
  EXPECT_EQ(chosen({.tf32 = true}, modern, StoredChoices{bf16, false, 3}),
            std::tuple(fp32, true, 3));
  EXPECT_EQ(chosen({.micro_batch = 2, .precision = fp16, .tf32 = false}, modern,
                   StoredChoices{fp32, true, 3}),
            std::tuple(fp16, false, 2));
}

TEST(MicroBatch, AStoredOneGivesWayOnlyIfItNoLongerFitsTheGpus) {
  const ModelOutline llama = open_model("llama-8b", {}).outline;
  const auto on = [&](int ranks, double free_bytes, const std::optional<StoredChoices>& stored) {
    TrainSettings settings{.seq_len = 1024, .global_batch = 6720};
    choose_defaults(settings, llama, ranks, Gpus{"", true, free_bytes}, stored);
    return settings.micro_batch.value();
  };
  const StoredChoices stored{Precision::bf16, false, on(8, 80e9, {})};
  EXPECT_EQ(on(8, 74e9, stored), stored.micro_batch);
  EXPECT_EQ(on(16, 80e9, stored), stored.micro_batch);
  EXPECT_LT(on(4, 80e9, stored), stored.micro_batch);
  EXPECT_EQ(on(4, 80e9, stored), on(4, 80e9, {}));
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
