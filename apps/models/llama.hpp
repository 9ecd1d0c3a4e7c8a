// Llama, with the parameter names and layouts of transformers. It takes [samples, tokens] and gives
// logits, in whatever dtype its parameters have. It knows nothing of how it is sharded or split
// across ranks.
#pragma once

#include "apps/models/llama_config.hpp"
#include "stretto/strategies/blueprint.hpp"

namespace stretto::detail::inline apps {

/// The embedding, a block for each layer, and the head, initialised as transformers does.
Blueprint blueprint_of(const LlamaConfig& config);

}  // namespace stretto::detail::inline apps
