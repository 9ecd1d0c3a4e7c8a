// What a rank says of itself and its host as it joins. All of it is cheap to find out.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace stretto::detail {

/// By name, as in {"UCX", "1.22.0"}.
using Versions = std::map<std::string, std::string>;

struct Profile {
  /// Of what must be the same on every rank that has it.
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

}  // namespace stretto::detail
