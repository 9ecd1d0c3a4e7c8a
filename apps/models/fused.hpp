// The models' element-wise work, with one pass over memory for forward and one for backward, in
// vector instructions. These are for fp32 on a CPU, and have no second derivative.
#pragma once

#include <ATen/core/Tensor.h>

namespace stretto::detail::inline apps {

inline bool can_fuse(const at::Tensor& x) { return x.is_cpu() && x.scalar_type() == at::kFloat; }

/// GELU in its approximation by tanh.
at::Tensor fused_gelu(const at::Tensor& x);
/// silu(gate) * up
at::Tensor fused_swiglu(const at::Tensor& gate, const at::Tensor& up);
/// Over the last dimension.
at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon);
/// Turns features i and i + width / 2 of each head. `heads` is [samples, tokens, heads, width], and
/// the tables are as in Rotary.
at::Tensor fused_rotate(const at::Tensor& heads, const at::Tensor& cosines,
                        const at::Tensor& sines);

}  // namespace stretto::detail::inline apps
