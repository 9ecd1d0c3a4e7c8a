// Samples as the tensors that an engine takes.
#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stretto/strategies/engine.hpp"
#include "stretto/training/data/sample_order.hpp"
#include "stretto/training/data/samples.hpp"

namespace stretto::detail {

/// Microbatch k is `size` of `chosen`, from place k * size; the last may be short. Its one input
/// and its one target are [samples, seq_len]. `samples` must outlive the result.
Microbatches microbatches_of(const Samples& samples, std::vector<std::int64_t> chosen,
                             std::int64_t size, at::Device device);

}  // namespace stretto::detail
