// Where ranks leave their transport's address for each other. Addresses are fetched when first
// needed, so that start-up grows with the peers that a rank talks to, not with the job.
#pragma once

#include <string>

#include "stretto/runtime/future.hpp"
#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline transports {

/// Any thread may call it, and its futures settle on any thread.
class Directory {
 public:
  virtual ~Directory() = default;

  virtual void publish(std::string address) = 0;
  /// Waits until that rank has published. Fails if it never can, or at a deadline.
  virtual Future<std::string> lookup(Rank rank) = 0;
};

}  // namespace stretto::detail::inline transports
