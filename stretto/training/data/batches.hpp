// Which samples a step trains on. That depends on the seed and the step alone, never on the ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stretto/strategies/engine.hpp"
#include "stretto/training/data/samples.hpp"

namespace stretto::detail {

/// Epoch after epoch of all samples, each in its epoch_order().
class SampleOrder {
 public:
  /// Without a seed, every epoch is in the order of the file.
  SampleOrder(std::int64_t count, std::optional<std::uint64_t> seed) : count_(count), seed_(seed) {}

  /// The samples at `size` places of the endless order, from place `first`.
  std::vector<std::int64_t> slice(std::int64_t first, std::int64_t size);

 private:
  std::int64_t sample_at(std::int64_t place);

  std::int64_t count_;
  std::optional<std::uint64_t> seed_;
  std::int64_t epoch_ = -1;
  std::vector<std::int64_t> order_;
};

/// Microbatch k is `size` of `chosen`, from place k * size; the last may be short. Its one input
/// and its one target are [samples, seq_len]. `samples` must outlive the result.
Microbatches microbatches_of(const Samples& samples, std::vector<std::int64_t> chosen,
                             std::int64_t size, at::Device device);

}  // namespace stretto::detail
