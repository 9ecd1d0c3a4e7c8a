#include "stretto/training/token_batches.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include "stretto/runtime/error.hpp"

namespace stretto {
namespace {

void check(std::span<const std::int64_t> lengths, std::int64_t max_tokens) {
  if (max_tokens < 1) {
    throw UsageError(fmt::format("max_tokens is {}: set it to 1 or more", max_tokens));
  }
  for (std::size_t sample = 0; sample < lengths.size(); ++sample) {
    if (lengths[sample] < 0) {
      throw UsageError(fmt::format("sample {} has a length of {}", sample, lengths[sample]));
    }
    if (lengths[sample] > max_tokens) {
      throw UsageError(fmt::format(
          "sample {} has {} tokens, and max_tokens is {}: drop or cut the long samples, or raise "
          "max_tokens to {}",
          sample, lengths[sample], max_tokens, std::ranges::max(lengths)));
    }
  }
}

}  // namespace

std::vector<Indices> batch_by_tokens(std::span<const std::int64_t> lengths,
                                     std::int64_t max_tokens) {
  check(lengths, max_tokens);
  Indices order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  // Stable, so that ranks and resumed runs agree whatever their standard library.
  std::ranges::stable_sort(order, {}, [&](std::int64_t sample) { return lengths[sample]; });

  std::vector<Indices> batches;
  for (const std::int64_t sample : order) {
    // It is the longest so far, so it decides how many fit.
    const std::int64_t capacity = max_tokens / std::max<std::int64_t>(lengths[sample], 1);
    if (batches.empty() || std::ssize(batches.back()) >= capacity) batches.emplace_back();
    batches.back().push_back(sample);
  }
  return batches;
}

}  // namespace stretto
