// The type that a model computes in. It includes no LibTorch, so that the command can name it.
#pragma once

namespace stretto {

/// Master weights, gradient sums and optimizer state are fp32 in all three. fp16 also scales the
/// loss.
enum class Precision { fp32, bf16, fp16 };

}  // namespace stretto
