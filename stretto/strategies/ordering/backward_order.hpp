// The ops of a backward pass, in an order that is fixed before the pass starts. The order depends
// only on which units forward called, so ranks agree on it whatever branches they took inside those
// units. Autograd's hooks decide only how soon each op runs.
//
// Autograd runs nodes in the reverse of the order in which they were made. So when it reaches a
// call's outputs, every call that began after that one ended is completely done.
#pragma once

#include <cstdint>
#include <vector>

#include "stretto/strategies/model/parameter_table.hpp"
#include "stretto/strategies/ordering/ops.hpp"

namespace stretto::detail::inline strategies {

/// One forward of a unit. The times are a count of all beginnings and ends.
struct UnitCall {
  Index unit = root_unit;
  std::uint64_t began = 0;
  std::uint64_t ended = 0;
};

struct BackwardOp {
  Op op;
  /// The time in forward that it undoes. Ops run from late to early, and the root's are at 0.
  std::uint64_t time = 0;
};

std::vector<BackwardOp> plan_backward_order(const ParameterTable& table,
                                            const std::vector<UnitCall>& calls);

}  // namespace stretto::detail::inline strategies
