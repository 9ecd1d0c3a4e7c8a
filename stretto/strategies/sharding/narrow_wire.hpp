// Packs floats as bf16, or as int8 with an fp32 scale for each block. The conversions are
// LibTorch's operators, on the caller's stream.
#pragma once

#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

// These take one-dimensional tensors of whole blocks. What is not finite stays so, and in int8 it
// spoils its whole block.

std::int64_t packed_bytes(Wire wire, std::int64_t count);
void pack(Wire wire, const at::Tensor& values, const at::Tensor& packed);
/// Adds to `values`, or with `overwrites` replaces them.
void unpack(Wire wire, const at::Tensor& packed, const at::Tensor& values, bool overwrites);

}  // namespace stretto::detail::inline strategies
