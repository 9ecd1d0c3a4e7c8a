#include "stretto/strategies/sharding/narrow_wire.hpp"

#include <limits>

#include <ATen/ATen.h>

namespace stretto::detail::inline strategies {
namespace {

constexpr double most_levels = 127;

/// Calls `convert(values, levels, scales)` on matrices with a row for each block. A CPU takes as
/// many at a time as stay in its cache from one operator to the next.
template <class Convert>
void for_each_run(const at::Tensor& values, const at::Tensor& packed, Convert convert) {
  const std::int64_t count = values.numel();
  const at::Tensor blocks = values.view({-1, wire_block});
  const at::Tensor levels = packed.narrow(0, 0, count).view(at::kChar).view({-1, wire_block});
  const at::Tensor scales = packed.slice(0, count).view(at::kFloat).unsqueeze(1);
  const std::int64_t length = values.is_cpu() ? 1 << 10 : 1 << 19;
  for (std::int64_t first = 0; first < blocks.size(0); first += length) {
    const Range run{first, std::min(length, blocks.size(0) - first)};
    convert(run.of(blocks), run.of(levels), run.of(scales));
  }
}

}  // namespace

std::int64_t packed_bytes(Wire wire, std::int64_t count) {
  return count / wire_block * static_cast<std::int64_t>(wire_block * wire_bytes(wire, 4));
}

void pack(Wire wire, const at::Tensor& values, const at::Tensor& packed) {
  if (values.numel() == 0) return;
  if (wire == Wire::bf16) return void(packed.view(at::kBFloat16).copy_(values));
  for_each_run(values, packed, [](const auto& blocks, const auto& levels, const auto& scales) {
    const at::Tensor exact = blocks.to(at::kFloat);
    at::Tensor work = exact.abs();
    // amax passes a NaN on. The least scale keeps a block of zeros from being divided by 0.
    scales.copy_(
        work.amax(1, true).div_(most_levels).clamp_min_(std::numeric_limits<float>::min()));
    levels.copy_(at::div_out(work, exact, scales).round_());
  });
}

void unpack(Wire wire, const at::Tensor& packed, const at::Tensor& values, bool overwrites) {
  if (values.numel() == 0) return;
  if (wire == Wire::bf16) {
    const at::Tensor narrow = packed.view(at::kBFloat16);
    return void(overwrites ? values.copy_(narrow) : values.add_(narrow));
  }
  for_each_run(values, packed, [=](const auto& blocks, const auto& levels, const auto& scales) {
    overwrites ? blocks.copy_(levels).mul_(scales)
               : blocks.addcmul_(levels.to(blocks.scalar_type()), scales);
  });
}

}  // namespace stretto::detail::inline strategies
