// GPT-2, with the parameter names and layouts of transformers. It takes [samples, tokens] and gives
// logits, in whatever dtype its parameters have. It knows nothing of how it is sharded or split
// across ranks.
#pragma once

#include "apps/models/gpt2_config.hpp"
#include "stretto/strategies/blueprint.hpp"

namespace stretto::detail::inline apps {

/// The embeddings, a block for each layer, and the head, initialised as GPT-2 was.
Blueprint blueprint_of(const Gpt2Config& config);

}  // namespace stretto::detail::inline apps
