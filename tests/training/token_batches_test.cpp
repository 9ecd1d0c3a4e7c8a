#include "stretto/training/token_batches.hpp"

#include <random>

#include "tests/training/scratch.hpp"

namespace stretto {
namespace {

using ::testing::ElementsAre;

TEST(TokenBatches, PaddingCountsAgainstTheBudget) {
  EXPECT_THAT(batch_by_tokens(Indices{5, 1, 3, 1, 8, 3}, 8),
              ElementsAre(Indices{1, 3}, Indices{2, 5}, Indices{0}, Indices{4}));
}

TEST(TokenBatches, EverySampleIsInOneBatchAndEveryBatchIsFull) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    auto from = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
    const int budget = from(1, 100);
    Indices lengths(from(0, 80));
    for (std::int64_t& length : lengths) length = from(1, from(1, budget));

    const std::vector<Indices> batches = batch_by_tokens(lengths, budget);
    std::vector<int> times(lengths.size());
    for (std::size_t index = 0; index < batches.size(); ++index) {
      const Indices& batch = batches[index];
      ASSERT_FALSE(batch.empty());
      for (const std::int64_t sample : batch) {
        ++times.at(sample);
        EXPECT_LE(lengths[sample] * std::ssize(batch), budget);
      }
      if (index + 1 < batches.size()) {
        EXPECT_GT(lengths[batches[index + 1].front()] * (std::ssize(batch) + 1), budget);
      }
    }
    EXPECT_THAT(times, ::testing::Each(1));
  }
}

TEST(TokenBatches, AnEmptySampleCountsAsOneToken) {
  EXPECT_THAT(batch_by_tokens(Indices{0, 0, 0}, 2), ElementsAre(Indices{0, 1}, Indices{2}));
}

TEST(TokenBatches, RefusesBadInput) {
  using detail::refuses;
  auto batching = [](Indices lengths, int budget) {
    return [=] { batch_by_tokens(lengths, budget); };
  };
  EXPECT_THAT(batching({3, 9, 12}, 8), refuses("sample 1 has 9 tokens, and max_tokens is 8"));
  EXPECT_THAT(batching({3, 9, 12}, 8), refuses("raise max_tokens to 12"));
  EXPECT_THAT(batching({3, -1}, 8), refuses("sample 1 has a length of -1"));
  EXPECT_THAT(batching({}, 0), refuses("max_tokens is 0"));
}

}  // namespace
}  // namespace stretto
