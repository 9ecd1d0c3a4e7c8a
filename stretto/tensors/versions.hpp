// What the LibTorch that this process has loaded says of itself.
#pragma once

#include "stretto/launch/rank_info.hpp"

namespace stretto::detail::inline tensors {

/// Of LibTorch, and of the CUDA and cuDNN that it was built with.
Versions libtorch_versions();

}  // namespace stretto::detail::inline tensors
