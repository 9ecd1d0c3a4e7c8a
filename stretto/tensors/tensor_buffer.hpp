// Tensors as Buffers and back. Both ways share the memory and keep it alive.
#pragma once

#include <optional>

#include <ATen/core/Tensor.h>

#include "stretto/runtime/buffer.hpp"
#include "stretto/transports/dtype.hpp"

namespace stretto::detail::inline tensors {

/// The tensor must be contiguous. The buffer carries no event: RankContext::to_buffer adds one.
Buffer as_buffer(const at::Tensor& tensor);
/// The result has one dimension.
at::Tensor as_tensor(const Buffer& buffer, const at::TensorOptions& options);

/// Nothing for a type that the collectives' kernels lack.
std::optional<DType> find_dtype(at::ScalarType type);
/// Throws UsageError for such a type.
DType dtype_of(at::ScalarType type);

}  // namespace stretto::detail::inline tensors
