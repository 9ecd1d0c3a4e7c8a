// How the launcher tells ranks that they may outnumber the GPUs.
#pragma once

namespace stretto::detail {

/// If it is 1, local rank i takes GPU i modulo their number.
constexpr const char* share_gpus_variable = "STRETTO_SHARE_GPUS";

}  // namespace stretto::detail
