#include "apps/models/rotary.hpp"

#include <numbers>

#include <ATen/ATen.h>

#include "apps/models/fused.hpp"
#include "stretto/tensors/staging.hpp"

namespace stretto::detail::inline apps {
namespace {

// They are computed in fp32, though fp64 would be more exact: models were trained with these
// roundings, which a long sequence magnifies.
at::Tensor frequencies_of(const RotaryConfig& config, std::int64_t head_width) {
  const at::Tensor plain =
      at::pow(config.base, at::arange(0, head_width, 2, at::kFloat) / head_width).reciprocal();
  if (const auto& ramp = config.ramp) {
    const at::Tensor slowed =
        ((at::arange(head_width / 2, at::kFloat) - ramp->first) / (ramp->last - ramp->first))
            .clamp(0, 1);
    return (slowed * plain / config.slowing) + ((1 - slowed) * plain);
  }
  if (!config.band) return plain / config.slowing;
  const auto [original_positions, low, high] = *config.band;
  const at::Tensor turns = plain * (original_positions / (2 * std::numbers::pi));
  const at::Tensor kept = ((turns - low) / (high - low)).clamp(0, 1);
  return ((1 - kept) * plain / config.slowing) + (kept * plain);
}

}  // namespace

Rotary::Rotary(const RotaryConfig& config, std::int64_t head_width)
    : frequencies_(frequencies_of(config, head_width)), gain_(config.gain) {}

at::Tensor Rotary::rotate(const at::Tensor& heads) {
  if (!cosines_.defined() || cosines_.size(0) != heads.size(1) ||
      cosines_.dtype() != heads.dtype() || cosines_.device() != heads.device()) {
    const at::Tensor angles =
        at::arange(heads.size(1), at::kFloat).outer(frequencies_).unsqueeze(1);
    cosines_ = upload((angles.cos() * gain_).repeat({1, 1, 2}).to(heads.dtype()), heads.device());
    sines_ = upload(at::cat({-angles.sin(), angles.sin()}, -1).mul(gain_).to(heads.dtype()),
                    heads.device());
  }
  if (can_fuse(heads)) return fused_rotate(heads, cosines_, sines_);
  return (heads * cosines_) + (heads.roll(heads.size(-1) / 2, -1) * sines_);
}

}  // namespace stretto::detail::inline apps
