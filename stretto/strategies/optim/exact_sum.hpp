// Sums whose bits do not depend on the order of their terms, nor on which rank holds which.
//
// Such a sum is a tensor of doubles, with a bin for each exponent of a float. Floats of one
// exponent add up in a double without rounding, while there are fewer than 2^29 of them. So bins
// may be added to each other in any order, as by an all-reduce, and only their total is rounded.
#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

namespace stretto::detail::inline strategies {

constexpr std::int64_t sum_bins = 256;

/// The bins of these values, each taken as the sum of two floats.
at::Tensor binned(const at::Tensor& values);
/// The bins of the squared norm of one-dimensional tensors. It is the same however they are cut, as
/// long as each cut is at a multiple of 64 elements from a parameter's start.
at::Tensor binned_squares(const std::vector<at::Tensor>& tensors);

}  // namespace stretto::detail::inline strategies
