#include "stretto/runtime/memory/arena.hpp"

#include <cstring>
#include <random>

#include <gtest/gtest.h>

namespace stretto::detail {
namespace {

constexpr std::size_t mebibyte = 1 << 20;

TEST(Arena, BlocksNeverOverlapAndAllComeBack) {
  Arena arena(2 * mebibyte);
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must replay.
  std::vector<std::span<unsigned char>> live;
  const auto free_one = [&] {
    std::swap(live[random() % live.size()], live.back());
    const auto block = live.back();
    ASSERT_EQ(std::memcmp(block.data(), block.data() + 1, block.size() - 1), 0);
    arena.free(block.data());
    live.pop_back();
  };
  for (int turn = 0; turn < 1500; ++turn) {
    if (live.size() > random() % 80) free_one();
    const std::size_t bytes = 1 + (random() % (std::size_t{1} << random() % 22));
    auto* const data = static_cast<unsigned char*>(arena.allocate(bytes));
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(data) % 64, 0U);
    std::memset(data, turn, bytes);
    live.emplace_back(data, bytes);
  }
  while (!live.empty()) free_one();
  ASSERT_NE(arena.allocate(9 * mebibyte), nullptr);
  EXPECT_EQ(arena.mapped_bytes(), 10 * mebibyte);
}

TEST(Arena, ARepeatedPatternSettlesOnTheSameMemory) {
  Arena arena(2 * mebibyte);
  const auto step = [&] {
    std::vector<void*> blocks;
    for (const std::size_t bytes : {mebibyte / 3, 3 * mebibyte, mebibyte, 7 * mebibyte}) {
      void* const passing = arena.allocate(2 * bytes);
      blocks.push_back(arena.allocate(bytes));
      arena.free(passing);
    }
    for (void* block : blocks) arena.free(block);
    return std::pair(blocks, arena.mapped_bytes());
  };
  for (int warming = 0; warming < 3; ++warming) step();
  const auto settled = step();
  EXPECT_EQ(step(), settled);
}

TEST(Arena, RefusesWhatNoMachineHas) {
  Arena arena;
  EXPECT_EQ(arena.allocate(std::size_t{1} << 60), nullptr);
  EXPECT_EQ(arena.allocate(~std::size_t{0}), nullptr);
}

}  // namespace
}  // namespace stretto::detail
