// The variables by which the launcher's flags reach the ranks' GPUs. Each is on if it is 1.
#pragma once

namespace stretto::detail {

/// Ranks may outnumber the GPUs: local rank i takes GPU i modulo their number.
constexpr const char* share_gpus_variable = "STRETTO_SHARE_GPUS";
/// A rank runs only on the cores of its GPU's NUMA node.
constexpr const char* bind_numa_variable = "STRETTO_BIND_NUMA";

}  // namespace stretto::detail
