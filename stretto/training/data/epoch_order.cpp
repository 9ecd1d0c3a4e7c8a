#include "stretto/training/data/epoch_order.hpp"

#include <numeric>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/randperm.h>

namespace stretto::detail::inline training {

Indices epoch_order(std::int64_t count, std::optional<std::uint64_t> seed, std::int64_t epoch) {
  Indices order(count);
  if (seed) {
    at::Tensor view = at::from_blob(order.data(), {count}, at::kLong);
    at::randperm_out(view, count, at::detail::createCPUGenerator(*seed + epoch));
  } else {
    std::iota(order.begin(), order.end(), 0);
  }
  return order;
}

}  // namespace stretto::detail::inline training
