// Where a rank stands in its job and on its host.
#pragma once

#include "stretto/runtime/types.hpp"

namespace stretto::detail {

struct Placement {
  Rank rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  /// Its host's place among the job's hosts. A host's ranks are consecutive, unless another
  /// launcher has dealt them otherwise.
  int host = 0;
};

}  // namespace stretto::detail
