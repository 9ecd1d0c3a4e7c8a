#include "stretto/runtime/wire.hpp"

#include <random>

#include <gtest/gtest.h>

#include "stretto/runtime/error.hpp"

namespace stretto {
namespace {

struct Empty {
  bool operator==(const Empty&) const = default;
};

struct Everything {
  bool flag;
  double number;
  std::string text;
  std::chrono::milliseconds time;
  std::optional<int> maybe;
  std::vector<std::int16_t> numbers;
  std::vector<Empty> empties;
  std::array<std::pair<char, std::string>, 2> pairs;
  std::map<std::string, std::variant<int, std::vector<bool>>> table;

  bool operator==(const Everything&) const = default;
};

Everything sample() {
  return {true,
          -0.5,
          std::string("a\0b", 3),
          std::chrono::seconds(3),
          7,
          {1, -2},
          {{}, {}},
          {{{'x', "y"}, {'z', ""}}},
          {{"a", 1}, {"b", std::vector{true, false}}}};
}

TEST(Wire, NestedValuesComeBackEqual) {
  EXPECT_EQ(wire::decode<Everything>(wire::encode(sample())), sample());
}

TEST(Wire, BuffersTravelBesideTheBytes) {
  const std::vector<Buffer> buffers{Buffer::allocate(1 << 20), Buffer::allocate(0)};
  const detail::Packet packet = wire::encode(buffers);
  EXPECT_LT(packet.bytes.size(), 32);
  EXPECT_EQ(wire::decode<std::vector<Buffer>>(packet)[0].data, buffers[0].data);
  EXPECT_THROW(wire::decode<std::vector<Buffer>>({packet.bytes, {buffers[0]}}), Error);
}

TEST(Wire, EveryTruncationAndExtensionIsRefused) {
  const std::string bytes = wire::encode(sample()).bytes;
  for (std::size_t length = 0; length < bytes.size(); ++length) {
    EXPECT_THROW(wire::decode<Everything>({bytes.substr(0, length)}), Error) << length;
  }
  EXPECT_THROW(wire::decode<Everything>({bytes + "x"}), Error);
}

TEST(Wire, DamagedBytesDecodeOrThrowAnError) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must replay.
  int refused = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    detail::Packet packet = wire::encode(sample());
    packet.bytes[random() % packet.bytes.size()] = static_cast<char>(random());
    try {
      wire::decode<Everything>(packet);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace stretto
