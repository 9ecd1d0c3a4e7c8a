// Where a rank stands in its job, and what it says of itself and its host as it joins.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline launch {

struct RankPosition {
  Rank rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  /// Its host's place among the job's hosts. A host's ranks are consecutive, unless another
  /// launcher has placed them otherwise.
  int host = 0;
};

/// By name, as in {"UCX", "1.22.0"}.
using Versions = std::map<std::string, std::string>;

struct Profile {
  /// The versions of libraries that must be the same on every rank that uses them.
  Versions versions;
  std::string host;
  /// Equal for ranks that can share memory.
  std::uint64_t machine = 0;
  bool uses_gpu = false;
  /// The address at which it reached the coordinator.
  std::string hub_address;
};

/// Stretto's version and a digest of its sources, as in "0.1.0+3fa94c01".
const char* stretto_build();

/// The profile of this process. `libraries` has the versions of what the layers above link. NCCL
/// counts only for a rank that uses a GPU.
Profile own_profile(Versions libraries, bool uses_gpu);

}  // namespace stretto::detail::inline launch
