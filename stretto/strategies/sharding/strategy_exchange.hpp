// The Exchange that asks a user's Strategy. It shows the buffers as tensors, orders the loop's
// stream around each call, and makes one call at a time.
#pragma once

#include <memory>

#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

/// The table must be complete. `actor` is the sharding actor's name.
std::unique_ptr<Exchange> make_strategy_exchange(const EngineContext& context,
                                                 const std::string& actor);

}  // namespace stretto::detail::inline strategies
