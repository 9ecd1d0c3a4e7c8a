// NCCL makes a communicator when a group first uses a lane, and buffers for an algorithm when a
// call first picks it. In a first step that is at the peak of memory, and NCCL cannot take back
// what LibTorch has cached. So a GPU's engine makes each kind of call once while memory is still
// free.
#pragma once

#include "stretto/strategies/sharding/replicated_parameters.hpp"

namespace stretto::detail::inline strategies {

/// Every rank calls it, once the table is complete.
void connect_communicators(const EngineContext& context, const ReplicatedParameters& replicated);

}  // namespace stretto::detail::inline strategies
