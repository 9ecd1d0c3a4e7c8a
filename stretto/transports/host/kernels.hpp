// Combines two runs of elements. Integers wrap round, min and max pass a NaN on, and 16-bit floats
// are widened to fp32, combined, and rounded to the nearest even.
#pragma once

#include <cstddef>

#include "stretto/transports/dtype.hpp"

namespace stretto::detail::inline transports {

/// `out` may be either input. No pointer need be aligned.
using Kernel = void (*)(const std::byte* left, const std::byte* right, std::byte* out,
                        std::size_t bytes);

/// For a reduction that has_kernel().
Kernel kernel_for(DType dtype, Reduction reduction);

/// Copies with non-temporal stores, for a target that would leave the cache before it is read.
void copy_past_cache(const std::byte* from, std::byte* to, std::size_t bytes);

}  // namespace stretto::detail::inline transports
