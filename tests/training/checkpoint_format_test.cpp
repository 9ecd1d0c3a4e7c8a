// Shards, manifests and the folder that holds them, in one process.
#include <numeric>
#include <random>

#include "stretto/training/checkpoints/format/folder.hpp"
#include "stretto/training/checkpoints/format/rescue.hpp"
#include "stretto/training/checkpoints/format/stored_checkpoint.hpp"
#include "stretto/training/checkpoints/loss_trend.hpp"
#include "stretto/training/checkpoints/timing.hpp"
#include "tests/training/scratch.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::ElementsAre;

TEST(Slices, OverlapsAreExactlyTheSharedElements) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a failure must repeat.
  std::mt19937 random(1);
  auto up_to = [&](std::int64_t most) { return static_cast<std::int64_t>(random() % (most + 1)); };
  auto any_slice = [&] {
    Slice slice{.stride = std::array{1, 4, 6, 12, 48}.at(up_to(4))};
    slice.run = 1 + up_to(slice.stride - 1);
    slice.offset = up_to(slice.stride - slice.run);
    const std::int64_t elements = 48 / slice.stride * slice.run;
    slice.first = up_to(elements);
    slice.count = up_to(elements - slice.first);
    return slice;
  };
  for (int round = 0; round < 5000; ++round) {
    const Slice one = any_slice();
    const Slice other = any_slice();
    std::vector<std::pair<std::int64_t, std::int64_t>> expected;
    for (std::int64_t left = 0; left < one.count; ++left) {
      for (std::int64_t right = 0; right < other.count; ++right) {
        if (one.place_of(one.first + left) == other.place_of(other.first + right))
          expected.emplace_back(left, right);
      }
    }
    decltype(expected) found;
    for_each_overlap(one, other, [&](std::int64_t left, std::int64_t right, std::int64_t count) {
      while (count-- > 0) found.emplace_back(left++, right++);
    });
    ASSERT_EQ(found, expected) << "round " << round;
  }
}

/// A matrix of 2 x 6 letters, in two shards that have three columns each.
void stage(const fs::path& folder, std::int64_t step, const FolderLock& claim) {
  Manifest manifest{.step = step};
  fs::create_directories(staging_path(folder, step));
  for (const std::string_view letters : {"abcghi", "defjkl"}) {
    const std::int64_t shard = std::ssize(manifest.shards);
    const NewFile file(staging_path(folder, step) / shard_name(shard));
    ShardWriter writer({{{"a \"matrix\"", "U8", {2, 6}}, {3 * shard, 3, 6, 0, 6}}});
    manifest.shards.push_back(
        writer.write([&](auto, auto offset, auto count) { return letters.substr(offset, count); },
                     std::bind_front(&NewFile::write_at, &file)));
  }
  claim.publish(manifest);
}

std::string read_all(const fs::path& place) {
  const StoredCheckpoint checkpoint(place);
  return checkpoint.read(checkpoint.contents().tensors().at(0));
}

TEST(CheckpointFormat, NoFlippedBitGoesUnnamed) {
  const Scratch scratch;
  stage(scratch.path(), 7, FolderLock(scratch.path(), 0s));
  EXPECT_EQ(read_all(scratch.path()), "abcdefghijkl");
  for (const std::string& name : {std::string(manifest_name), shard_name(1)}) {
    const std::string path = "step-7/" + name;
    const std::string sound(MappedFile(scratch.path() / path).bytes());
    for (std::size_t place = 0; place < sound.size(); ++place) {
      std::string damaged = sound;
      damaged[place] = static_cast<char>(damaged[place] ^ (1 << (place % 8)));
      scratch.put(path, damaged);
      EXPECT_THAT([&] { read_all(scratch.path()); }, refuses(name)) << "byte " << place;
    }
    scratch.put(path, sound);
  }
}

TEST(CheckpointFormat, AMissingShardAndALaterVersionAreNamed) {
  const Scratch scratch;
  stage(scratch.path(), 7, FolderLock(scratch.path(), 0s));
  fs::remove(scratch.path() / "step-7" / shard_name(1));
  EXPECT_THAT([&] { read_all(scratch.path()); }, refuses("shard-00001.safetensors: is missing"));
  scratch.put("step-7/manifest.json", R"({"format": "stretto-checkpoint", "version": 2})");
  EXPECT_THAT([&] { read_all(scratch.path()); }, refuses("reads version 1"));
}

TEST(FolderLock, KeepsTheNewestAndTouchesNothingElse) {
  const Scratch scratch;
  for (const char* name : {"step-007", "step-3.mine", ".step-10.partial"})
    fs::create_directory(scratch.path() / name);
  scratch.put(".step-10.partial/" + shard_name(0), "left by a kill");
  const FolderLock claim(scratch.path(), 0s);
  for (const int step : {2, 9, 10, 11}) stage(scratch.path(), step, claim);
  claim.set_aside_after(10);
  claim.prune({2});
  EXPECT_THAT(list_checkpoints(scratch.path()), ElementsAre(10, 9));
  for (const char* name : {"step-007", "step-3.mine", "step-11.unusable"})
    EXPECT_TRUE(is_taken(scratch.path() / name));
}

TEST(FolderLock, RemovesNoFileThatItDidNotWrite) {
  const Scratch scratch;
  const fs::path& top = scratch.path();
  for (const char* name : {"step-1", ".mine.partial", "archive"}) fs::create_directory(top / name);
  const FolderLock claim(top, 0s);
  stage(top / "archive", 2, FolderLock(top / "archive", 0s));
  fs::create_directory_symlink(top / "archive/step-2", top / "step-2");
  for (const int step : {3, 4, 5}) stage(top, step, claim);
  for (const char* name : {"step-1/model.pt", "step-3/notes.txt"}) scratch.put(name, "mine");
  claim.prune({1});
  EXPECT_THAT(list_checkpoints(top), ElementsAre(5, 2, 1));
  for (const char* name : {"step-1/model.pt", "step-3.pruned/notes.txt", ".mine.partial"})
    EXPECT_TRUE(is_taken(top / name)) << name;
  EXPECT_FALSE(is_taken(top / "step-3.pruned" / shard_name(0)));
  EXPECT_EQ(read_all(top / "step-2"), "abcdefghijkl");
}

TEST(Rescue, IsPublishedByTheHostThatCompletesItAndOnlyIfItIsNews) {
  const Scratch scratch;
  const fs::path folder = scratch.path() / "checkpoints";
  fs::create_directory(folder);
  stage(folder, 3, FolderLock(folder, 0s));
  const auto rescue = [&](std::int64_t step, int shard, std::uint64_t id) {
    const MappedFile file(folder / "step-3" / shard_name(shard));
    const Buffer memory = Buffer::copy_of(std::as_bytes(std::span(file.bytes())));
    return rescue_snapshot({{step, 2, {{shard, memory}}}, folder, id}, /*is_job_over=*/false);
  };
  EXPECT_FALSE(rescue(3, 0, 1));
  {
    const FolderLock living_job(folder, 0s);
    EXPECT_FALSE(rescue(7, 0, 1));
  }
  EXPECT_FALSE(rescue(7, 0, 1).value().is_whole);
  EXPECT_FALSE(rescue(7, 1, 2).value().is_whole);
  EXPECT_THAT(list_checkpoints(folder), ElementsAre(3));
  EXPECT_TRUE(rescue(7, 1, 1).value().is_whole);
  EXPECT_EQ(read_all(folder / "step-7"), "abcdefghijkl");
  EXPECT_TRUE(list_rescued(folder).empty());
}

TEST(SaveTiming, ACheckpointThatHasFailedIsTriedAgainWithinAMinute) {
  const SaveTiming::Clock::time_point start;
  SaveTiming timing(start, 0, usual_checkpoint_interval, std::nullopt);
  timing.stepped(start + 20min);
  EXPECT_TRUE(timing.is_checkpoint_due());
  timing.began_checkpoint();
  timing.stepped(start + 21min);
  EXPECT_FALSE(timing.is_checkpoint_due());
  timing.failed_checkpoint();
  EXPECT_TRUE(timing.is_checkpoint_due());
}

TEST(LossTrend, ARiseLastsUntilTheMeanIsDownAgain) {
  LossTrend trend;
  std::int64_t step = 0;
  const auto take = [&](double loss, double norm = 1) { trend.stepped(++step, loss, norm, true); };
  for (const double loss : {5, 4, 3, 9, 3}) take(loss);
  EXPECT_EQ(trend.last_stable_step(), 5);
  for (const double loss : {200., 1e30, 90., 3.}) take(loss);
  EXPECT_EQ(trend.last_stable_step(), 5);
  for (int count = 0; count < 30; ++count) take(3);
  EXPECT_EQ(trend.last_stable_step(), step);
  take(NAN, 1e4);
  EXPECT_EQ(trend.last_stable_step(), step - 1);
}

TEST(FolderLock, HasOneHolderAtATime) {
  const Scratch scratch;
  std::optional<FolderLock> first(std::in_place, scratch.path(), 0s);
  EXPECT_THAT([&] { FolderLock(scratch.path(), 0s); }, refuses("another job is writing there"));
  first.reset();
  EXPECT_NO_THROW(FolderLock(scratch.path(), 0s));
}

TEST(SaveTiming, SnapshotsTakeLessThanAFiftiethOfTheTime) {
  const SaveTiming::Clock::time_point start;
  SaveTiming timing(start, 0, 0s, std::nullopt);
  EXPECT_TRUE(timing.is_snapshot_affordable());
  for (int first = 0; first < 2; ++first) timing.ended_snapshot(0s, true);
  timing.began_snapshot();
  timing.stepped(start + 66s);
  EXPECT_FALSE(timing.is_snapshot_affordable());
  timing.ended_snapshot(1s, true);
  EXPECT_FALSE(timing.is_snapshot_affordable());
  timing.stepped(start + 67s);
  EXPECT_TRUE(timing.is_snapshot_affordable());
}

TEST(SaveTiming, AStopLeavesTimeForAStepAndASave) {
  SaveTiming::Clock::time_point now;
  const auto deadline = now + 1h;
  SaveTiming timing(now, 0, 20min, deadline);
  timing.ended_checkpoint(100s);
  int checkpoints = 0;
  for (; !timing.must_stop(); timing.stepped(now += 60s)) {
    if (timing.is_checkpoint_due()) timing.began_checkpoint(), ++checkpoints;
  }
  EXPECT_EQ(checkpoints, 2);
  EXPECT_GE(deadline - now, 200s);
  EXPECT_LE(deadline - now, 6min);
}

}  // namespace
}  // namespace stretto::detail
