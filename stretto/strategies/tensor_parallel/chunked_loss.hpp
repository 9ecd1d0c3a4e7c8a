// A linear head and its cross-entropy in one, a chunk of tokens at a time, so that the logits never
// exist whole. The gradient of a chunk's logits follows from the chunk alone. So forward makes the
// gradients as it goes, backward only scales them, and no product is computed twice.
#pragma once

#include "stretto/strategies/tensor_parallel/product.hpp"

namespace stretto::detail::inline strategies {

/// A target with this value adds nothing to the loss.
constexpr std::int64_t ignored_target = -100;

/// The loss in fp32, summed over the targets. With `is_split`, the factor has this tensor rank's
/// share of the `classes`. Without it, `engine` may be null.
at::Tensor chunked_cross_entropy(const std::shared_ptr<EngineInterface>& engine,
                                 const at::Tensor& input, const Factor& head,
                                 const at::Tensor& targets, std::int64_t classes, bool is_split);

}  // namespace stretto::detail::inline strategies
