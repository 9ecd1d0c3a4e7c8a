// An engine's parts, for the layers above it.
#pragma once

#include "stretto/strategies/autograd/autograd_hooks.hpp"

namespace stretto::detail::inline strategies {

struct EngineAccess {
  static ShardedModel& model(Engine& engine);
  static AutogradHooks& hooks(Engine& engine);
};

}  // namespace stretto::detail::inline strategies
