// For each line "COUNT RANKS RANK GLOBAL_BATCH SHUFFLE SEED EPOCH" of its input, prints a Sampler's
// batches as a line of JSON.
#include <iostream>

#include <fmt/ranges.h>

#include "stretto/training/sampler.hpp"

int main() {
  std::int64_t count = 0;
  int ranks = 0;
  stretto::Rank rank = 0;
  stretto::SamplerOptions options;
  stretto::SamplerPosition start;
  while (std::cin >> count >> ranks >> rank >> options.global_batch >> options.shuffle >>
         options.seed >> start.epoch) {
    fmt::print("{}\n", stretto::Sampler(rank, ranks, count, options).batches(start));
  }
}
