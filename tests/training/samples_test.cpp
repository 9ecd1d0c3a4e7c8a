#include "stretto/training/data/samples.hpp"

#include <set>

#include <fmt/format.h>
#include <sys/stat.h>

#include "stretto/training/data/data_files.hpp"
#include "stretto/training/data/epoch_order.hpp"
#include "stretto/training/data/sample_order.hpp"
#include "stretto/training/formats/llm_c.hpp"
#include "tests/training/scratch.hpp"

namespace stretto::detail {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

std::string npy(std::string_view type, std::string_view shape, const std::string& data) {
  const std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}), }}\n", type, shape);
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header + data;
}

std::vector<std::int64_t> row(const Samples& samples, std::int64_t index) {
  std::vector<std::int64_t> tokens(samples.seq_len() + 1);
  samples.read(index, tokens);
  return tokens;
}

using Remarks = std::vector<std::string>;

Samples of_text(const std::string& text, std::int64_t seq_len, std::int64_t vocabulary = 256) {
  return {{PinnedReader("book.txt", text)}, seq_len, vocabulary};
}

Samples of_files(const std::vector<std::filesystem::path>& paths, std::int64_t seq_len,
                 std::int64_t vocabulary = 128) {
  Remarks remarks;
  const std::vector<PinnedFile> files = pin_files(paths, DataFormat::automatic, remarks);
  return {std::vector<PinnedReader>(files.begin(), files.end()), seq_len, vocabulary};
}

std::string text_of(const Samples& samples) {
  std::string text;
  for (std::int64_t index = 0; index < samples.count(); ++index) {
    const std::vector<std::int64_t> tokens = row(samples, index);
    text.append(tokens.begin() + (index == 0 ? 0 : 1), tokens.end());
  }
  return text;
}

TEST(Samples, ShareOneTokenWithTheNextAndDropTheTail) {
  const Samples samples = of_text("abcde\xff", 2);
  EXPECT_EQ(samples.count(), 2);
  EXPECT_THAT(row(samples, 0), ElementsAre('a', 'b', 'c'));
  EXPECT_THAT(row(samples, 1), ElementsAre('c', 'd', 'e'));
  EXPECT_THAT(row(of_text("a\xff", 1), 0), ElementsAre('a', 255));
}

TEST(Samples, NeedOneTokenMoreThanTheirLength) {
  EXPECT_EQ(of_text("abcd", 3).count(), 1);
  EXPECT_THAT([] { of_text("abc", 3); }, refuses("3 bytes"));
}

TEST(Samples, NameATokenOutsideTheVocabularyAheadOrWhenItIsRead) {
  const Samples samples = of_text("abcd\x80", 2, 128);
  const auto names_it = refuses("book.txt: byte 128 at offset 4");
  EXPECT_THAT([&] { samples.check_vocabulary(5); }, names_it);
  EXPECT_NO_THROW(samples.check_vocabulary(4));
  EXPECT_THAT([&] { row(samples, 1); }, names_it);
}

TEST(Npy, ReadsEveryWidthSignAndByteOrder) {
  const auto only = [](std::string_view type, const std::string& data) {
    return parse_npy(npy(type, "1,", data), "tokens.npy")[0];
  };
  EXPECT_EQ(only("|u1", "\xff"), 255);
  EXPECT_EQ(only("|i1", "\xff"), -1);
  EXPECT_EQ(only("<u2", "\x50\xc4"), 50256);
  EXPECT_EQ(only(">u2", "\xc4\x50"), 50256);
  EXPECT_EQ(only("<i4", "\x9c\xff\xff\xff"), -100);
  EXPECT_EQ(only("<i8", "\0\0\0\0\1\0\0\0"s), std::int64_t{1} << 32);
}

TEST(Npy, RefusesWhatIsNotARowOfIntegers) {
  EXPECT_THAT([] { parse_npy(npy("<f4", "1,", "abcd"), "a"); }, refuses("dtype <f4"));
  EXPECT_THAT([] { parse_npy(npy("|u1", "2, 2", "abcd"), "a"); }, refuses("shape (2, 2)"));
  EXPECT_THAT([] { parse_npy(npy("|u1", "", "a"), "a"); }, refuses("shape"));
  const std::string whole = npy("<u2", "2,", "abcd");
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(parse_npy(whole.substr(0, size), "a"), UsageError) << size;
  }
}

TEST(Tokens, AreGuessedToBeTextOnlyIfTheyLookLikeIt) {
  const Scratch scratch;
  const auto guess = [&](const std::string& name, const std::string& bytes) {
    return open_tokens(scratch.put(name, bytes), DataFormat::automatic);
  };
  EXPECT_TRUE(guess("book", "text").are_bytes);
  EXPECT_FALSE(guess("renamed.dat", npy("|u1", "1,", "a")).are_bytes);
  EXPECT_THAT([&] { guess("fake.npy", "text"); }, refuses("not a .npy file"));
  EXPECT_THAT([&] { guess("notepad.txt", "\xff\xfeh\0"s); }, refuses("UTF-16"));
  EXPECT_THAT([&] { guess("book.gz", "\x1f\x8b\x08"); }, refuses("compressed"));
  EXPECT_THAT([&] { guess("train.dat", "a\0b\0"s); }, refuses("--data-format text"));
  EXPECT_EQ(open_tokens(scratch.path() / "train.dat", DataFormat::text).values.size(), 4);
}

TEST(Tokens, InABinFileAreUint16UnlessThatIsInDoubt) {
  const Scratch scratch;
  const auto open = [&](const std::string& bytes, DataFormat format = DataFormat::automatic) {
    return open_tokens(scratch.put("train.bin", bytes), format);
  };
  EXPECT_EQ(open("\x50\xc4").values[0], 50256);
  EXPECT_THAT([&] { open("\x50\xc4\0"s); }, refuses("no whole number of uint16"));
  EXPECT_THAT([&] { open(std::string(200, 'a')); }, refuses("looks like text"));
  std::string wide;
  for (int token = 0; token < 50; ++token) wide += "\0\xf4\1\0"s;
  EXPECT_THAT([&] { open(wide); }, refuses("--data-format uint32"));
  EXPECT_EQ(open(wide, DataFormat::uint32).values[49], 128000);
}

TEST(LlmC, RefusesAHeaderThatDoesNotFitItsFile) {
  std::string whole = "\x88\xd8\x34\1\1\0\0\0\2\0\0\0"s;
  whole.resize(1024);
  whole += "\1\0\2\0"s;
  EXPECT_EQ(parse_llm_c(whole, "a")[1], 2);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(parse_llm_c(whole.substr(0, size), "a"), UsageError) << size;
  }
  whole[4] = 2;
  EXPECT_THAT([&] { parse_llm_c(whole, "a"); }, refuses("version 2"));
}

TEST(Samples, NeverSpanFilesAndRemarkOnOddOnes) {
  const Scratch scratch;
  const std::vector paths{scratch.put("a", "\xef\xbb\xbf"s + "abcd"), scratch.put("b", ""),
                          scratch.put("c", "e\r\nfg")};
  const Samples samples = of_files(paths, 2);
  ASSERT_EQ(samples.count(), 3);
  EXPECT_THAT(row(samples, 0), ElementsAre('a', 'b', 'c'));
  EXPECT_THAT(row(samples, 2), ElementsAre('\n', 'f', 'g'));
  EXPECT_THAT(samples.remark(), testing::Optional(testing::HasSubstr("1 of 3 files")));
  Remarks remarks;
  pin_files(paths, DataFormat::automatic, remarks);
  EXPECT_THAT(remarks, ElementsAre(testing::HasSubstr("/c has CRLF")));
  const std::vector mixed{paths[0], scratch.put("d.bin", "a\0"s)};
  EXPECT_THAT([&] { of_files(mixed, 2); }, refuses("cannot take both"));
}

TEST(Samples, CheckTheStartOfEveryFile) {
  const Scratch scratch;
  const Samples samples =
      of_files({scratch.put("a", "abcde"), scratch.put("b", "\xef\xbb\xbf"s + "a\x80" + "c")}, 2);
  EXPECT_THAT([&] { samples.check_vocabulary(1); }, refuses("/b: byte 128 at offset 4"));
}

TEST(Samples, KeepToTheBytesThatWerePinned) {
  const Scratch scratch;
  const Samples samples = of_files({scratch.put("a.npy", npy("|u1", "5,", "abcde"))}, 2);
  // As a writer leaves it halfway through adding to it.
  scratch.put("a.npy", npy("|u1", "9,", "abcdefg"));
  EXPECT_EQ(text_of(samples), "abcde");
  for (const std::string& other : {npy("|u1", "5,", "abcdX"), npy("|u1", "4,", "abcd")}) {
    std::filesystem::rename(scratch.put("new", other), scratch.path() / "a.npy");
    EXPECT_THAT([&] { row(samples, 0); }, refuses("a.npy: has changed"));
  }
  std::filesystem::remove(scratch.path() / "a.npy");
  EXPECT_THAT([&] { samples.verify(); }, refuses("a.npy: No such file"));
  scratch.put("a.npy", npy("|u1", "5,", "abcde"));
  EXPECT_EQ(text_of(samples), "abcde");
}

TEST(Samples, OfJsonLinesAreTheirTexts) {
  const Scratch scratch;
  std::string lines = "\xef\xbb\xbf";
  std::string expected;
  for (int line = 0; line < 3000; ++line) {
    const std::string filler(line % 500 == 7 ? 40'000 : line % 13, 'x');
    lines += fmt::format(
        R"({{"id": {0}, "text": "caf\u00e9 {0}\t{1}", "more": {{"text": -Infinity}}, "score": NaN}}{2})",
        line, filler, line % 3 == 0 ? "\r\n\r\n{\"text\": \"\"}\n" : "\n");
    expected += fmt::format("caf\xc3\xa9 {}\t{}\n", line, filler);
  }
  lines.pop_back();
  const std::string found = text_of(of_files({scratch.put("a.JSONL", lines)}, 997, 256));
  EXPECT_EQ(found, expected.substr(0, ((expected.size() - 1) / 997 * 997) + 1));
  for (const char* line : {R"({"body": "a"})", R"({"text": 1})", "[1]", "{"}) {
    const auto file = scratch.put("b.jsonl", "{\"text\": \"abc\"}\n\n"s + line);
    EXPECT_THAT([&] { of_files({file}, 2); }, refuses("b.jsonl:3: is not a JSON object with"));
  }
}

TEST(DataFiles, ComeInOneOrderFromFoldersAndPatterns) {
  const Scratch scratch;
  const auto top = scratch.path() / "d[1]";
  std::filesystem::create_directories(top / "more");
  std::filesystem::create_directory_symlink(top, top / "more" / "circle");
  for (const char* name : {"b.bin", "a.npy", "val.bin", ".x.bin", "notes", "more/c.bin"}) {
    scratch.put("d[1]/"s + name, "");
  }
  Remarks remarks;
  EXPECT_THAT(find_files({top}, {}, remarks, {top / "more/../val.bin"}),
              ElementsAre(top / "a.npy", top / "b.bin", top / "more/c.bin"));
  EXPECT_THAT(find_files({top}, {.preferred = FileKind::text}, remarks),
              ElementsAre(top / "notes"));
  EXPECT_THAT([&] { find_files({top / "*.txt"}, {}, remarks); }, refuses("matches no file"));
}

TEST(DataFiles, NeverIncludeOneThatIsHeldOutUnderAnyName) {
  const Scratch scratch;
  const auto& top = scratch.path();
  const auto held_out = scratch.put("val.txt", "v");
  std::filesystem::create_symlink(held_out, top / "link.txt");
  std::filesystem::create_hard_link(held_out, top / "twin.txt");
  std::filesystem::create_directory(top / "run");
  scratch.put("run/metrics.jsonl", "{}");
  Remarks remarks;
  const auto find = [&](const std::vector<std::string>& places) {
    return find_files(places, {.run_folder = top / "run"}, remarks, {held_out});
  };
  EXPECT_THAT([&] { find({top}); }, refuses("never trained on"));
  EXPECT_THAT([&] { find({held_out}); }, refuses("never trained on"));
  const auto own = scratch.put("own.txt", "o");
  EXPECT_THAT(find({top / "link.txt", own, top / "run", top / "tw*", held_out}), ElementsAre(own));
}

TEST(DataFiles, AFolderGivesItsTokensOnlyIfTheyCouldBeThoseOfItsText) {
  const Scratch scratch;
  const auto text = scratch.put("input.txt", std::string(1000, 'a'));
  Remarks remarks;
  const auto stray = scratch.put("lengths.npy", std::string(200, 'a'));
  EXPECT_THAT(find_files({scratch.path()}, {}, remarks), ElementsAre(text));
  const auto tokens = scratch.put("train.BIN", std::string(500, 'a'));
  EXPECT_THAT(find_files({scratch.path()}, {}, remarks), ElementsAre(stray, tokens));
  EXPECT_THAT(remarks, ElementsAre(testing::HasSubstr("lengths.npy is passed over"),
                                   testing::HasSubstr("input.txt is passed over")));
}

TEST(SampleOrder, IsPyTorchsFromAnyPlace) {
  for (const std::int64_t count : {1, 2, 17, 5000}) {
    for (const std::uint64_t seed : {std::uint64_t{3}, UINT64_MAX}) {
      Indices expected = epoch_order(count, seed, 0);
      std::ranges::copy(epoch_order(count, seed, 1), std::back_inserter(expected));
      EXPECT_EQ(SampleOrder(count, seed).slice(0, 2 * count), expected);
      const std::int64_t place = count + (count / 20);
      EXPECT_EQ(SampleOrder(count, seed).slice(place, 1)[0], expected[place]);
    }
  }
}

TEST(SampleOrder, NeedsNoMemoryForSamplesThatAreNotTaken) {
  for (const std::int64_t count :
       {SampleOrder::most_in_pytorch_order, std::int64_t{300'000'000}, std::int64_t{3} << 40}) {
    SampleOrder order(count, 1);
    const Indices first = order.slice(0, 100'000);
    const std::set<std::int64_t> distinct(first.begin(), first.end());
    EXPECT_EQ(distinct.size(), first.size());
    EXPECT_LT(*distinct.rbegin(), count);
    const auto is_early = [&](std::int64_t sample) { return sample < count / 2; };
    EXPECT_NEAR(std::ranges::count_if(first, is_early), 50'000, 1000);
    EXPECT_NE(order.slice(count, 3), order.slice(0, 3));
  }
}

TEST(Tokens, ComeOnlyFromRegularFiles) {
  const Scratch scratch;
  ASSERT_EQ(::mkfifo((scratch.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT([&] { open_tokens(scratch.path() / "pipe", DataFormat::text); }, refuses("a pipe"));
  EXPECT_THAT([&] { open_tokens(scratch.path(), DataFormat::text); }, refuses("a folder"));
  EXPECT_THAT([] { open_tokens("no\nsuch", DataFormat::text); }, refuses("No such file"));
}

}  // namespace
}  // namespace stretto::detail
