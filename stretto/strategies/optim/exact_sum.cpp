#include "stretto/strategies/optim/exact_sum.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>

namespace stretto::detail::inline strategies {
namespace {

constexpr std::int64_t block = 64;
constexpr int mantissa_bits = 23;

at::Tensor bins_of_floats(const at::Tensor& floats) {
  const at::Tensor exponents =
      floats.view(at::kInt).bitwise_right_shift(mantissa_bits).bitwise_and_(sum_bins - 1);
  return at::zeros({sum_bins}, floats.options().dtype(at::kDouble))
      .index_add_(0, exponents.to(at::kLong), floats.to(at::kDouble));
}

// A GPU's kernel orders a row's sum by the number of rows, so there it is spelled out.
at::Tensor squares_of_blocks(const at::Tensor& values) {
  const at::Tensor rows = values.view({-1, block}).to(at::kFloat);
  if (rows.is_cpu()) return at::linalg_vector_norm(rows, 2, 1).square_();
  at::Tensor sums = rows.square();
  for (std::int64_t half = block / 2; half > 0; half /= 2) {
    sums = sums.narrow(1, 0, half) + sums.narrow(1, half, half);
  }
  return sums.view(-1);
}

}  // namespace

at::Tensor binned(const at::Tensor& values) {
  const at::Tensor high = values.reshape(-1).to(at::kFloat);
  const at::Tensor low = (values.reshape(-1) - high).to(at::kFloat).nan_to_num_(0, 0, 0);
  return bins_of_floats(at::cat({high, low}));
}

at::Tensor binned_squares(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> squares;
  for (const at::Tensor& each : tensors) {
    const std::int64_t rest = each.numel() % block;
    const std::int64_t even = each.numel() - rest;
    if (even > 0) squares.push_back(squares_of_blocks(each.narrow(0, 0, even)));
    if (rest > 0)
      squares.push_back(
          squares_of_blocks(at::constant_pad_nd(each.narrow(0, even, rest), {0, block - rest})));
  }
  return squares.empty() ? at::zeros({sum_bins}, at::kDouble) : bins_of_floats(at::cat(squares));
}

}  // namespace stretto::detail::inline strategies
