// What a Communicator promises. The same checks run on the CPU and on the GPU double.
#pragma once

#include "stretto/tensors/world.hpp"

namespace stretto::testing {

void check_every_type_and_reduction(World& world);
void check_calls_that_move_tensors(World& world);
/// Through torch.distributed's interface, in a job of its own beside the World's.
void check_the_backend(World& world);

}  // namespace stretto::testing
