#include "stretto/training/formats/safetensors.hpp"

#include <random>

#include "tests/training/scratch.hpp"

namespace stretto::detail {
namespace {

std::string file_with(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header +
         std::string(data_bytes, 'x');
}

std::string good_file() {
  return file_with(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)"
                   R"("b":{"dtype":"F16","shape":[1,3],"data_offsets":[8,14]}})",
                   14);
}

TEST(Safetensors, ReadsBackWhatWasWritten) {
  const Scratch scratch;
  const auto path = scratch.path() / "model.safetensors";
  SafetensorsWriter writer(
      path, {{"z \"quoted\"", "BF16", {1, 2}}, {"empty", "F32", {0, 5}}, {"scalar", "F32", {}}});
  writer.append("abcd");
  writer.append("");
  writer.append("efgh");
  writer.finish();

  const StoredTensors tensors = read_safetensors(path);
  ASSERT_EQ(tensors.size(), 3);
  const StoredTensor& first = tensors.at("z \"quoted\"");
  EXPECT_EQ(first.bytes, "abcd");
  EXPECT_EQ(first.layout.dtype, "BF16");
  EXPECT_THAT(first.layout.shape, testing::ElementsAre(1, 2));
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(first.bytes.data()) % 8, 0);
  first.file.release_pages();
  EXPECT_EQ(tensors.at("empty").bytes, "");
  EXPECT_EQ(tensors.at("scalar").bytes, "efgh");
}

TEST(Safetensors, NamesEachKindOfDamage) {
  const auto tensor = [](const std::string& fields) { return R"({"a":{)" + fields + "}}"; };
  const std::string first = R"("a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]})";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "only 0 bytes"},
      {"<!DOCTYPE html><html>", "its header claims"},
      {"version 1 of git-lfs\noid sha256:00", "Git LFS pointer"},
      {file_with("{", 0), "not valid JSON"},
      {file_with("[]", 0), "an object is needed"},
      {file_with(std::string(100'000, '['), 0), "nested"},
      {file_with(R"({"a":null})", 0), "must describe a tensor"},
      {file_with(tensor(R"("dtype":"F33","shape":[],"data_offsets":[0,4])"), 4), "F33"},
      {file_with(tensor(R"("dtype":"U8","data_offsets":[0,1])"), 1), "\"shape\" is missing"},
      {file_with(tensor(R"("dtype":"U8","shape":[-1],"data_offsets":[0,1])"), 1), "that shape"},
      {file_with(tensor(R"("dtype":"U8","shape":[1.5],"data_offsets":[0,1])"), 1), "whole numbers"},
      {file_with(tensor(R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])"), 0),
       "that shape"},
      {file_with(tensor(R"("dtype":"F32","shape":[2],"data_offsets":[0,4])"), 4), "take 8 bytes"},
      {file_with(tensor(R"("dtype":"U8","shape":[4],"data_offsets":[1,5])"), 5), "no tensor owns"},
      {file_with("{" + first + "," + first + "}", 4), "comes twice"},
      {file_with("{" + first + R"(,"b":{"dtype":"U8","shape":[4],"data_offsets":[2,6]}})", 6),
       "b overlaps"},
      {file_with("{" + first + "}", 1), "cut short by 3 bytes"},
      {file_with("{" + first + "}", 6), "2 bytes follow"},
  };
  const Scratch scratch;
  for (const auto& [bytes, words] : cases) {
    const auto path = scratch.put("bad.safetensors", bytes);
    EXPECT_THAT([&] { read_safetensors(path); },
                testing::AllOf(refuses(words), refuses("bad.safetensors: ")));
  }
}

TEST(Safetensors, RefusesAFileCutAtAnyByte) {
  const Scratch scratch;
  const std::string whole = good_file();
  EXPECT_EQ(read_safetensors(scratch.put("whole", whole)).size(), 2);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(read_safetensors(scratch.put("cut", whole.substr(0, size))), UsageError) << size;
  }
}

TEST(Safetensors, AChangedByteIsRefusedInOneLineOrLeavesTheTensorsInsideTheFile) {
  const Scratch scratch;
  std::seed_seq seed{7};
  std::mt19937 random(seed);
  for (int round = 0; round < 1000; ++round) {
    std::string bytes = good_file();
    bytes[random() % bytes.size()] = static_cast<char>(random());
    try {
      std::string data;
      for (const auto& [name, tensor] : read_safetensors(scratch.put("changed", bytes))) {
        data += tensor.bytes;
      }
      EXPECT_EQ(data.size(), 14) << round;
    } catch (const UsageError& error) {
      EXPECT_THAT(error.what(), testing::Not(testing::HasSubstr("\n"))) << round;
    }
  }
}

TEST(StagedFolder, AppearsOnlyWhenPublishedAndLeavesNothingOtherwise) {
  const Scratch scratch;
  const auto folder = scratch.path() / "model";
  {
    const StagedFolder abandoned(folder);
    write_file(abandoned.path() / "half", "x");
  }
  EXPECT_TRUE(std::filesystem::is_empty(scratch.path()));

  StagedFolder staged(folder);
  write_file(staged.path() / "whole", "x");
  EXPECT_FALSE(is_taken(folder));
  staged.publish();
  EXPECT_EQ(MappedFile(folder / "whole").bytes(), "x");
  EXPECT_THROW(write_file(folder / "whole", "y"), Error);
}

TEST(StagedFolder, LosesNothingOfAFolderThatIsThereButTheFileItReplaces) {
  const Scratch scratch;
  const auto folder = scratch.path() / "model";
  std::filesystem::create_directory(folder);
  for (const char* name : {"weights", "edited", "edited.old", "mine"})
    write_file(folder / name, "before");
  write_file(folder / "same", "now");
  StagedFolder staged(folder);
  for (const char* name : {"weights", "edited", "same"}) write_file(staged.path() / name, "now");
  staged.publish("weights");
  std::map<std::string, std::string> files;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder))
    files.emplace(file.filename(), MappedFile(file).bytes());
  EXPECT_EQ(files, (decltype(files){{"weights", "now"},
                                    {"edited", "now"},
                                    {"same", "now"},
                                    {"mine", "before"},
                                    {"edited.old", "before"},
                                    {"edited.old.old", "before"}}));
}

}  // namespace
}  // namespace stretto::detail
