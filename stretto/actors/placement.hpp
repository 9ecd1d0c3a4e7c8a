// Where a rank stands in its job and on its host.
#pragma once

#include "stretto/runtime/types.hpp"

namespace stretto::detail {

struct Placement {
  Rank rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
};

}  // namespace stretto::detail
