// Rotary position embeddings (RoPE). Feature i of a head rotates together with feature i + width /
// 2, as in transformers, by an angle that grows with the token's position.
#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "apps/models/llama_config.hpp"

namespace stretto::detail::inline apps {

/// A model's layers share one. It is no module, so a lower precision never rounds its frequencies.
class Rotary {
 public:
  Rotary(const RotaryConfig& config, std::int64_t head_width);

  /// `heads` is [samples, tokens, heads, head width], with every token from the first.
  at::Tensor rotate(const at::Tensor& heads);

 private:
  at::Tensor frequencies_;
  double gain_;
  /// They are cached for the length, dtype and device of the latest call. The first half of the
  /// sines is negated.
  at::Tensor cosines_;
  at::Tensor sines_;
};

}  // namespace stretto::detail::inline apps
