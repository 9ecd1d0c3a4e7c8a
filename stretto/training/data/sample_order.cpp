#include "stretto/training/data/sample_order.hpp"

#include <bit>
#include <utility>

#include "stretto/training/data/epoch_order.hpp"

namespace stretto::detail::inline training {
namespace {

/// Once one sample in this many is taken, shuffling them all costs no more than going on.
constexpr std::int64_t whole_shuffle_share = 16;
constexpr int feistel_rounds = 6;

std::uint64_t scrambled(std::uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9U;
  value = (value ^ (value >> 27)) * 0x94d049bb133111ebU;
  return value ^ (value >> 31);
}

// A Feistel network permutes the numbers of some even width. Applying it again until the result is
// below `count` permutes those.
std::uint64_t permuted(std::uint64_t place, std::uint64_t count, std::uint64_t key) {
  const auto half = (std::bit_width(count) + 1) / 2;
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  while (true) {
    for (int round = 0; round < feistel_rounds; ++round) {
      const std::uint64_t low = place & mask;
      place = (low << half) | ((place >> half) ^ (scrambled(low + scrambled(key + round)) & mask));
    }
    if (place < count) return place;
  }
}

}  // namespace

Indices SampleOrder::slice(std::int64_t first, std::int64_t size) {
  Indices samples;
  samples.reserve(size);
  for (std::int64_t place = first; place < first + size; ++place) {
    samples.push_back(sample_at(place / count_, place % count_));
  }
  return samples;
}

std::int64_t SampleOrder::sample_at(std::int64_t epoch, std::int64_t place) {
  if (!seed_) return place;
  if (count_ > most_in_pytorch_order) {
    return static_cast<std::int64_t>(permuted(place, count_, scrambled(*seed_ + epoch)));
  }
  if (epoch != shuffle_.epoch) {
    shuffle_ = {.epoch = epoch, .draws = std::mt19937(static_cast<std::uint32_t>(*seed_ + epoch))};
  }
  if (place >= count_ / whole_shuffle_share && std::ssize(shuffle_.settled) < count_) {
    shuffle_.moved = {};
    shuffle_.settled = epoch_order(count_, seed_, epoch);
  }
  while (std::ssize(shuffle_.settled) <= place) settle_next();
  return shuffle_.settled[place];
}

void SampleOrder::settle_next() {
  const auto take = [&](std::int64_t place) {
    const auto moved = shuffle_.moved.extract(place);
    return moved ? moved.mapped() : place;
  };
  const std::int64_t place = std::ssize(shuffle_.settled);
  const std::int64_t other =
      place + (static_cast<std::int64_t>(shuffle_.draws()) % (count_ - place));
  shuffle_.settled.push_back(take(other));
  if (other != place) shuffle_.moved.emplace(other, take(place));
}

}  // namespace stretto::detail::inline training
