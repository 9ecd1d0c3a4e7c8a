#include "stretto/training/data/samples.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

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

TEST(Samples, ShareOneTokenWithTheNextAndDropTheTail) {
  const Samples samples(tokens_of_text("abcde\xff", "text"), 2, 256);
  EXPECT_EQ(samples.count(), 2);
  EXPECT_THAT(row(samples, 0), ElementsAre('a', 'b', 'c'));
  EXPECT_THAT(row(samples, 1), ElementsAre('c', 'd', 'e'));
  EXPECT_THAT(row(Samples(tokens_of_text("a\xff", "text"), 1, 256), 0), ElementsAre('a', 255));
}

TEST(Samples, NeedOneTokenMoreThanTheirLength) {
  EXPECT_EQ(Samples(tokens_of_text("abcd", "text"), 3, 256).count(), 1);
  EXPECT_THAT([] { Samples(tokens_of_text("abc", "text"), 3, 256); }, refuses("3 bytes"));
}

TEST(Samples, NameATokenOutsideTheVocabularyAheadOrWhenItIsRead) {
  const Samples samples(tokens_of_text("abcd\x80", "book.txt"), 2, 128);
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
  EXPECT_THAT([&] { guess("train.bin", "a\0b\0"s); }, refuses("--data-format text"));
  EXPECT_EQ(open_tokens(scratch.path() / "train.bin", DataFormat::text).values.size(), 4);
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
