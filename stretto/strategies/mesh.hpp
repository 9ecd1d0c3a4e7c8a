// An engine's ranks form a grid of pipeline x data x tensor. These are its lines through one rank.
#pragma once

#include "stretto/tensors/world.hpp"

namespace stretto {

struct Mesh {
  /// The ranks with the same part of the model and other data. Share out a data set over these.
  World data;
  /// The ranks that a microbatch passes through.
  World pipeline;
  /// The ranks that compute a microbatch together, from the same inputs.
  World tensor;
};

}  // namespace stretto
