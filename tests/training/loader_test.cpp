#include "stretto/training/loader.hpp"

#include <atomic>
#include <numeric>

#include "tests/training/scratch.hpp"

namespace stretto {
namespace {

using ::testing::ElementsAre;

static_assert(std::ranges::input_range<Loader<int>>);

std::vector<int> numbers(int count) {
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

void wait_until(const std::atomic<int>& counter, int least) {
  for (int seen = counter; seen < least; seen = counter) counter.wait(seen);
}

void count_up(std::atomic<int>& counter) {
  ++counter;
  counter.notify_all();
}

TEST(Loader, KeepsTheOrderWhenLoadsEndInReverse) {
  std::atomic<int> ended = 0;
  auto load = [&](int item) {
    wait_until(ended, 3 - item);
    count_up(ended);
    return std::make_unique<int>(item);
  };
  std::vector<int> seen;
  for (std::unique_ptr<int>& batch : Loader(numbers(4), load, {.workers = 4})) {
    const std::unique_ptr<int> taken = std::move(batch);
    seen.push_back(*taken);
  }
  EXPECT_EQ(seen, numbers(4));
}

TEST(Loader, RunsAheadOfTheConsumerByThePrefetchAndNoMore) {
  constexpr int count = 200;
  constexpr int prefetch = 5;
  std::atomic<int> started = 0;
  auto load = [&](int item) {
    count_up(started);
    return item;
  };
  int taken = 0;
  for (const int item : Loader(numbers(count), load, {.workers = 3, .prefetch = prefetch})) {
    EXPECT_EQ(item, taken++);
    const int allowed = std::min(taken + prefetch, count);
    wait_until(started, allowed);
    EXPECT_EQ(started, allowed);
  }
  EXPECT_EQ(taken, count);
}

TEST(Loader, AnExceptionTakesThePlaceOfItsBatch) {
  Loader loader(numbers(5),
                [](int item) { return item != 2 ? item : throw UsageError("2 is damaged"); },
                {.workers = 2});
  std::vector<int> seen;
  auto read = [&] { std::ranges::copy(loader, std::back_inserter(seen)); };
  try {
    read();
    ADD_FAILURE() << "nothing was thrown";
  } catch (const UsageError& error) {
    EXPECT_STREQ(error.what(), "2 is damaged");
  }
  EXPECT_THAT(seen, ElementsAre(0, 1));
  read();
  EXPECT_THAT(seen, ElementsAre(0, 1, 3, 4));
}

TEST(Loader, LeavingEarlyEndsTheLoadsAndFreesTheBatches) {
  for (int round = 0; round < 100; ++round) {
    const auto token = std::make_shared<int>();
    std::atomic<int> started = 0;
    std::atomic<int> ended = 0;
    auto load = [&](int item) {
      ++started;
      std::this_thread::yield();
      ++ended;
      if (item == 4) throw Error("nobody waits for this one");
      return std::pair(item, token);
    };
    for (const auto& batch : Loader(numbers(1000), load, {.workers = 3, .prefetch = 4})) {
      if (batch.first == 2) break;
    }
    EXPECT_EQ(started, ended);
    EXPECT_LE(started, 3 + 4);
    EXPECT_EQ(token.use_count(), 1);
  }
}

TEST(Loader, MayBeEmptyOrMoved) {
  auto twice = [](int item) { return 2 * item; };
  Loader loader(numbers(0), twice);
  EXPECT_TRUE(loader.begin() == loader.end());
  loader = Loader(numbers(3), twice);
  std::vector<int> seen;
  std::ranges::copy(loader, std::back_inserter(seen));
  EXPECT_THAT(seen, ElementsAre(0, 2, 4));
}

TEST(Loader, RefusesBadOptions) {
  auto loading = [](LoaderOptions options) {
    return [=] { const Loader loader(numbers(1), std::identity(), options); };
  };
  EXPECT_THAT(loading({.workers = 0}), detail::refuses("0 workers"));
  EXPECT_THAT(loading({.workers = 3, .prefetch = 2}), detail::refuses("a prefetch of 2"));
}

}  // namespace
}  // namespace stretto
