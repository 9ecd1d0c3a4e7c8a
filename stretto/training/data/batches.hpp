// Samples as the tensors that an engine takes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stretto/strategies/engine.hpp"
#include "stretto/training/data/sample_order.hpp"
#include "stretto/training/data/samples.hpp"

namespace stretto::detail::inline training {

/// Microbatch k has the `size` samples of `chosen` from index k * size, and the last may be short.
/// Its one input and its one target are [samples, seq_len]. A microbatch that cannot be read is all
/// zeros, so that the other ranks are not left waiting, and `problem` then says why. `samples` and
/// `problem` must outlive the result.
Microbatches microbatches_of(const Samples& samples, std::vector<std::int64_t> chosen,
                             std::int64_t size, at::Device device,
                             std::optional<std::string>& problem);

/// The same microbatches, with this rank's share of an even deal loaded now. `problem` is that of
/// microbatches_of().
Microbatches preloaded(const Microbatches& microbatches, const Mesh& mesh,
                       const std::optional<std::string>& problem);

/// Every rank calls it, and all throw a UsageError if any has a problem.
void refuse_if_any(const World& world, const std::optional<std::string>& problem);

}  // namespace stretto::detail::inline training
