// How the loss of a linear head cuts up its tokens. `stretto plan` counts memory by the same rules.
#pragma once

#include <algorithm>
#include <cstdint>

namespace stretto::detail::inline strategies {

/// The tokens whose logits exist at once, where a rank has `classes` of them for each. A chunk must
/// be tall enough that its products are not bound by reading the weight, and on a GPU by launches.
constexpr std::int64_t tokens_per_chunk(std::int64_t classes, bool on_gpu) {
  const std::int64_t logits = std::int64_t{1} << (on_gpu ? 27 : 23);
  const std::int64_t multiple = on_gpu ? 1024 : 256;
  return std::max<std::int64_t>(logits / classes / multiple, 1) * multiple;
}

/// Forward leaves for backward either the weight's gradient in fp32, or the logits' gradient, from
/// which that follows. It is the second if that is smaller, as it is for few tokens.
constexpr bool keeps_logit_gradient(std::int64_t tokens, std::int64_t width,
                                    std::int64_t number_bytes) {
  return tokens * number_bytes < width * 4;
}

}  // namespace stretto::detail::inline strategies
