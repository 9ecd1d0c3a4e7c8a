#include "stretto/training/sampler.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "stretto/training/data/epoch_order.hpp"

namespace stretto {

Sampler::Sampler(const World& world, std::int64_t count, const SamplerOptions& options)
    : Sampler(world.rank(), world.size(), count, options) {}

Sampler::Sampler(Rank rank, int ranks, std::int64_t count, const SamplerOptions& options)
    : rank_(rank), ranks_(ranks), count_(count), options_(options) {
  if (rank < 0 || rank >= ranks) {
    throw UsageError(fmt::format("a sampler cannot be for rank {} of {}", rank, ranks));
  }
  if (count < 0) throw UsageError(fmt::format("a sampler cannot have {} samples", count));
  if (options.global_batch < 1) {
    throw UsageError(
        fmt::format("a sampler's global_batch is {}: set it to 1 or more", options.global_batch));
  }
}

std::int64_t Sampler::steps_left(SamplerPosition start) const {
  if (start.epoch < 0 || start.samples < 0 || start.samples > count_) {
    throw UsageError(fmt::format(
        "a sampler of {} samples has no position at sample {} of epoch {}: was it saved with "
        "another data set?",
        count_, start.samples, start.epoch));
  }
  const std::int64_t left = count_ - start.samples;
  return left == 0 ? 0 : ((left - 1) / options_.global_batch) + 1;
}

std::vector<Indices> Sampler::batches(SamplerPosition start) const {
  std::vector<Indices> batches(steps_left(start));
  const Indices order = detail::epoch_order(
      count_, options_.shuffle ? std::optional(options_.seed) : std::nullopt, start.epoch);
  // A rank that sat out a step in mid-epoch would bring its next batch to that step. So only as
  // many ranks take part as every full step can serve.
  const std::int64_t takers = std::min<std::int64_t>(ranks_, options_.global_batch);
  if (rank_ >= takers) return {};
  for (std::int64_t place = rank_; place < count_; place += takers) {
    if (place < start.samples) continue;
    batches[(place - start.samples) / options_.global_batch].push_back(order[place]);
  }
  if (!batches.empty() && batches.back().empty()) batches.pop_back();
  return batches;
}

SamplerPosition Sampler::after(SamplerPosition start, std::int64_t steps) const {
  const std::int64_t left = steps_left(start);
  if (steps < 0 || steps > left) {
    throw UsageError(fmt::format(
        "{} steps cannot follow sample {} of epoch {}, which has {} left: count the steps from "
        "the position that batches() was given",
        steps, start.samples, start.epoch, left));
  }
  if (steps == left) return {.epoch = start.epoch + 1};
  return {.epoch = start.epoch, .samples = start.samples + (steps * options_.global_batch)};
}

}  // namespace stretto
