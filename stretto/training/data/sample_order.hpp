// Which samples a step trains on. That depends on the seed and the step alone, never on the ranks.
// Its time and memory grow with the samples that have been taken, not with the size of the data
// set.
#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <unordered_map>

#include "stretto/training/indices.hpp"

namespace stretto::detail::inline training {

/// Epoch after epoch of all samples, each in its epoch_order(). From `most_in_pytorch_order`
/// samples on, an epoch has an order of Stretto's own.
class SampleOrder {
 public:
  /// Beyond this count, PyTorch's shuffle must place all samples before it can give the first.
  static constexpr std::int64_t most_in_pytorch_order = (UINT32_MAX / 20) - 1;

  /// Without a seed, every epoch is in the order of the files.
  SampleOrder(std::int64_t count, std::optional<std::uint64_t> seed) : count_(count), seed_(seed) {}

  /// The samples at `size` places of the endless order, from place `first`.
  Indices slice(std::int64_t first, std::int64_t size);

 private:
  /// The start of a Fisher-Yates shuffle, with the draws of PyTorch's.
  struct Shuffle {  // NOLINT(bugprone-random-generator-seed): each epoch seeds it.
    std::int64_t epoch = -1;
    std::mt19937 draws;
    /// The samples at the first places.
    Indices settled;
    /// The samples at later places, where a swap has changed them.
    std::unordered_map<std::int64_t, std::int64_t> moved;
  };

  std::int64_t sample_at(std::int64_t epoch, std::int64_t place);
  void settle_next();

  std::int64_t count_;
  std::optional<std::uint64_t> seed_;
  Shuffle shuffle_;
};

}  // namespace stretto::detail::inline training
